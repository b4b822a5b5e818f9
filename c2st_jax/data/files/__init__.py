"""Read tables as people save them. Bad input raises a one-line ValueError that names the file."""

from c2st_jax.data.files.names import find_column
from c2st_jax.data.files.options import ReadOptions
from c2st_jax.data.files.reading import read_pair, read_table

__all__ = ["ReadOptions", "find_column", "read_pair", "read_table"]
