"""Get a file's bytes: unpacked, and for text as UTF-8 with one kind of line end."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import tarfile
import zipfile
import zlib
from pathlib import Path

import charset_normalizer

from c2st_jax.data.files.names import listing

UNPACKING_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)

_PROBE_BYTES = 2**16
_DECOMPRESSORS = {
    rb"\x1f\x8b": gzip.decompress,
    rb"BZh[1-9](1AY|\x17rE)": bz2.decompress,
    rb"\xfd7zXZ": lzma.decompress,
}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it begins with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNSUPPORTED = {
    rb"\x80[\x02-\x05]": "a pickle, which is never loaded because it can run code",
    rb"\xd0\xcf\x11\xe0": "an old .xls or a password-protected workbook",
    rb"\x89HDF": "an HDF5 file",
    rb"%PDF": "a PDF",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    rb"ARROW1": "a Feather file",
    rb"(?i)\s*<(!doctype|html|\?xml)": "HTML or XML",
    rb'\s*(\{\s*"|\[\s*[\[{])': "JSON",
}
_SAVE_AS = "save the table as CSV, Parquet, xlsx or .npy"


def load(path: Path) -> tuple[str, bytes]:
    """Return the format (text, npy, npz, parquet or xlsx) and the bytes. Content decides, not the name."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise ValueError("no such file; check the path") from None
    except OSError as error:
        cause = "this is a directory" if path.is_dir() else f"cannot be opened ({error.strerror})"
        raise ValueError(f"{cause}; give the path of a readable file") from None
    try:
        kind, data = _unpack(data)
    except (*UNPACKING_ERRORS, RuntimeError) as error:  # zipfile raises RuntimeError for a password
        raise damaged("archive", error) from None
    if not data or data.isspace():
        raise ValueError("the file is empty; export it again")
    if kind == "text":
        for signature, description in _UNSUPPORTED.items():
            if re.match(signature, data):
                raise ValueError(f"this is {description}; {_SAVE_AS}")
        if path.suffix.lower() in (".npy", ".npz", ".parquet", ".xlsx"):
            raise ValueError(f"this is not a {path.suffix} file; correct its name or save it again")
    return kind, data


def damaged(what: str, error: Exception) -> ValueError:
    return ValueError(f"the {what} is truncated or damaged ({str(error)[:100]}); save or copy it again")


def _unpack(data: bytes) -> tuple[str, bytes]:
    for signature, decompress in _DECOMPRESSORS.items():
        if re.match(signature, data):
            try:
                data = decompress(data)
            except ValueError as error:  # bz2's report of a truncated stream
                raise EOFError(error) from None
            break
    if data[257:263] in (b"ustar\0", b"ustar "):
        raise ValueError("this is a tar archive; unpack it and give the file inside")
    if data.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX|\.DS_Store", name)]
            if "xl/workbook.xml" in members:
                return "xlsx", data
            if members and all(name.endswith(".npy") for name in members):
                return "npz", data
            if len(members) != 1:
                raise ValueError(f"the archive holds {listing(members, 5) or 'nothing'}; give a single table")
            data = archive.read(members[0])
    if data.startswith(b"\x93NUMPY"):
        return "npy", data
    return ("parquet" if re.match(rb"PAR1[\x00-\x08\x15]", data) else "text"), data


def to_utf8(data: bytes, encoding: str | None) -> bytes:
    """Recode text, and remove byte-order marks, padding and carriage returns."""
    encoding = encoding or _marked_encoding(data)
    if encoding is None:
        _refuse_binary(data)
        if not _is_utf8(data):
            encoding = _legacy_encoding(data)
    if encoding is not None:
        try:
            data = data.decode(encoding).encode()
        except LookupError:
            raise ValueError(f"--encoding {encoding!r} is unknown; try utf-8, utf-16 or cp1252") from None
        except UnicodeError:
            raise ValueError(f"the text is truncated or is not {encoding}; set --encoding") from None
        _refuse_binary(data)
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data.removeprefix(codecs.BOM_UTF8).replace(b"\0", b"").removesuffix(b"\x1a")


def _marked_encoding(data: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a NUL beside each ASCII character.
    even, odd = (data[start:_PROBE_BYTES:2].count(0) for start in (0, 1))
    if max(even, odd) > min(len(data), _PROBE_BYTES) / 4 and min(even, odd) < max(even, odd) / 10:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _refuse_binary(data: bytes) -> None:
    probe = data[:_PROBE_BYTES]
    controls = len(re.findall(rb"[\x02-\x08\x0e-\x19]", probe))
    if controls > len(probe) / 100 or probe.count(0) > len(probe) / 2:
        raise ValueError(f"this is binary data in an unknown format; {_SAVE_AS}")


def _is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def _legacy_encoding(data: bytes) -> str:
    start = re.search(rb"[\x80-\xff]", data)
    offset = data.rfind(b"\n", 0, start.start() if start else 0) + 1
    lines = data[offset : offset + _PROBE_BYTES].splitlines()
    probe = b"\n".join(line for line in lines[:-1] or lines if not line.isascii())
    # Detectors confuse the Latin code pages on short texts, so scattered accents mean Windows-1252.
    runs = re.findall(rb"[\x80-\xff]+", probe)
    if sum(len(run) > 2 for run in runs) <= len(runs) / 10 and not re.search(rb"[\x81\x8d\x8f\x90\x9d]", probe):
        return "cp1252"
    best = charset_normalizer.from_bytes(probe).best()
    if best is None:
        raise ValueError("the text encoding is not recognised; set --encoding")
    return best.encoding
