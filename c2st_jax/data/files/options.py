"""Settings that override what the readers would detect."""

import re
from dataclasses import dataclass

from c2st_jax.data.cells import PLAIN_NUMBER

WHITESPACE = " "  # as a delimiter: any run of spaces and tabs

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": WHITESPACE, "comma": ",", "semicolon": ";"}


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file. A field left at None is detected."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    dayfirst: bool | None = None
    sheet: str | int | None = None
    key: str | None = None
    text_columns: tuple[str, ...] | None = None
    na_values: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if self.delimiter is not None:
            delimiter = _DELIMITER_NAMES.get(self.delimiter.lower(), self.delimiter)
            if len(delimiter.encode()) != 1 or delimiter in '"\r\n':
                raise ValueError(f"--delimiter takes one ASCII character, tab or space, not {delimiter!r}")
            object.__setattr__(self, "delimiter", delimiter)
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"--decimal takes '.' or ',', not {self.decimal!r}")
        if self.thousands not in (None, ".", ",", " ", "'"):
            raise ValueError(f"--thousands takes '.', ',', a space or an apostrophe, not {self.thousands!r}")
        if self.decimal is not None and self.decimal == self.thousands:
            raise ValueError("--decimal and --thousands must differ")
        if self.skip_rows is not None and self.skip_rows < 0:
            raise ValueError(f"--skip-rows takes 0 or more, not {self.skip_rows}")
        for name in ("text_columns", "na_values"):
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(map(str, given)))

    @property
    def decimal_mark(self) -> str | None:
        """The decimal mark that either number option implies."""
        return self.decimal or {".": ",", ",": "."}.get(self.thousands or "")

    @property
    def na_numbers(self) -> list[float]:
        """The markers of missing values that are numbers, such as -999."""
        return [float(marker) for marker in self.na_values or () if re.fullmatch(PLAIN_NUMBER, marker)]
