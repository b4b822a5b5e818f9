"""Read tables as people save them. Bad input raises a one-line ValueError that names the file."""

from .export import spreadsheet_safe
from .names import find_column
from .options import ReadOptions
from .reading import read_pair, read_table

__all__ = ["ReadOptions", "find_column", "read_pair", "read_table", "spreadsheet_safe"]
