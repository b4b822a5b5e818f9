"""A file's format and bytes, and its text."""

import bz2
import gzip
import io
import lzma
import math
import re
import zipfile
import zlib
from pathlib import Path

import charset_normalizer

from c2st_jax.data.tables import listing

UNPACKING_ERRORS = (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)

# In order of preference. The library's own ranking mistakes short texts, even valid UTF-8, for other code pages.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_BINARY, _OTHER_SCRIPT = "[\x02-\x08\x0e-\x19].{0,50}[\x02-\x08\x0e-\x19]", "[\xb0-\xff]{5}"
_DECOMPRESSORS = {
    rb"\x1f\x8b": gzip.decompress,
    rb"BZh[1-9](1AY|\x17rE)": bz2.decompress,
    rb"\xfd7zXZ": lzma.decompress,
}
_FORMATS = {
    rb"\x93NUMPY": "npy",
    rb"PAR1[\x00-\x08\x15]": "parquet",
    rb"\x80[\x02-\x05]": "a pickle, which is never loaded because it can run code",
    rb"\xd0\xcf\x11\xe0": "an old .xls or a password-protected workbook",
    rb"\x89HDF|%PDF|ARROW1|\x28\xb5\x2f\xfd": "HDF5, PDF, Feather or Zstandard",
    rb"(?s).{257}ustar[\0 ]": "a tar archive",
    rb"(?i)\s*<(!doctype|html|\?xml)": "HTML or XML",
    rb'\s*(\{\s*"|\[\s*[\[{])': "JSON",
}
SAVE_AS = "save the table as CSV, Parquet, xlsx or .npy"


def load(path: Path) -> tuple[str, bytes]:
    """The format, or words for one that cannot be read, and the unpacked bytes. Content decides, not the name."""
    if not path.exists() or path.is_dir():
        raise ValueError(f"{'this is a directory' if path.exists() else 'no such file'}; check the path")
    data, members = path.read_bytes(), []
    try:
        data = next((unpack(data) for start, unpack in _DECOMPRESSORS.items() if re.match(start, data)), data)
        if data.startswith(b"PK\x03\x04"):
            archive = zipfile.ZipFile(io.BytesIO(data))
            members = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX|\.DS_Store", name)]
            if "xl/workbook.xml" in members or all(name.endswith(".npy") for name in members):
                return "xlsx" if "xl/workbook.xml" in members else "npy", data
            data = archive.read(members[0])
    except (*UNPACKING_ERRORS, RuntimeError) as error:  # zipfile raises RuntimeError for a password
        raise damaged("archive", error) from None
    if len(members) > 1:
        raise ValueError(f"the archive holds {listing(members, 5)}; give a single table")
    if not data or data.isspace():
        raise ValueError("the file is empty; export it again")
    kind = next((kind for start, kind in _FORMATS.items() if re.match(start, data)), "text")
    if kind == "text" and path.suffix.lower() in (".npy", ".npz", ".parquet", ".xlsx"):
        raise ValueError(f"this is not a {path.suffix} file; correct its name or save it again")
    return kind, data


def damaged(what: str, error: Exception) -> ValueError:
    return ValueError(f"the {what} is truncated or damaged ({str(error)[:100]}); save or copy it again")


def decode(data: bytes, encoding: str | None = None) -> str:
    if encoding is None:
        readings = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
        best = min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding), default=None)
        text, is_guess = str(best), best is not None and best.encoding == "cp1252"
        if best is None or re.search(_BINARY, text[: 2**16]) or (is_guess and re.search(_OTHER_SCRIPT, text)):
            raise ValueError(f"this is binary, or neither Unicode nor Windows-1252; set --encoding, or {SAVE_AS}")
    else:
        try:
            text = data.decode(encoding)
        except (LookupError, UnicodeError) as error:
            raise ValueError(f"--encoding {encoding!r} does not read this file ({error}); name another") from None
    return text.removeprefix("\ufeff").replace("\0", "").removesuffix("\x1a")
