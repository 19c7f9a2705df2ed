"""Options for the properties of a file that cannot be detected."""

import codecs
from collections.abc import Iterable
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from mmlppl.errors import DataError, require_choice, require_count

Codes = str | float | Iterable[str | float] | None


@dataclass(frozen=True)
class ReadOptions:
    """The validated options of ``read``."""

    sep: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str = "utf-8-sig"
    skip: int = 0
    sheet: str | int | None = None
    na: tuple[str, ...] = ()
    text: tuple[str, ...] = ()
    dayfirst: bool | None = None
    value_labels: bool = True

    @classmethod
    def from_keywords(cls, *, na: Codes = None, text: Codes = None, **options: Any) -> ReadOptions:
        for name in options:
            require_choice("Each option", name, [field.name for field in fields(cls)])
        return cls(na=_to_string_tuple("na", na), text=_to_string_tuple("text", text), **options)

    def __post_init__(self) -> None:
        require_count("skip", self.skip, least=0)
        for name in ("sep", "decimal", "thousands"):
            mark = getattr(self, name)
            if mark is not None and (not isinstance(mark, str) or len(mark) != 1 or mark in '"\r\n0123456789'):
                raise DataError(f"{name} must be one character, and no digit, quote or line end, not {mark!r}.")
        if not isinstance(self.dayfirst, bool | None):
            raise DataError(f"dayfirst must be True, False or None, not {self.dayfirst!r}.")
        if not isinstance(self.value_labels, bool):
            raise DataError(f"value_labels must be True or False, not {self.value_labels!r}.")
        if self.decimal and self.decimal == self.thousands:
            raise DataError(f"decimal and thousands are both {self.decimal!r}. They must differ.")
        try:
            codecs.lookup(self.encoding)
        except LookupError, TypeError:
            raise DataError(f"There is no encoding {self.encoding!r}. Try cp1252 or utf-16.") from None


def _to_string_tuple(option: str, value: Codes) -> tuple[str, ...]:
    if value is None:
        return ()
    codes = list(value) if isinstance(value, Iterable) and not isinstance(value, str | dict) else [value]
    if not all(isinstance(code, str | Real) for code in codes):
        raise DataError(f"{option} must be a string, a number or a list of them, not {value!r}.")
    return tuple(str(code).strip() for code in codes)
