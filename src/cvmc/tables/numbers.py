"""Numbers as people and spreadsheets write them."""

import re
import unicodedata
from collections.abc import Iterable

from cvmc.tables.table import DecimalMark

# What R, pandas, Stata, SQL and spreadsheets write for a missing value.
MISSING = {"", ".", "NA", "<NA>", "N/A", "n/a", "#N/A", "NaN", "nan", "NaT", "NULL", "null", "\\N"}
_WORDS = {"true": 1.0, "false": 0.0}
_NOT_FINITE = re.compile(r"[+-]?(nan|inf|infinity)")
_DRESSED = re.compile(
    r"(?P<sign>[+-]?) ?[$€£¥]? ?(?P<late_sign>-?)"
    r"(?P<digits>[.,]?[0-9](?:[0-9.,' ]*[0-9])?[.,]?)(?:[ed](?P<power>[+-]?[0-9]{1,999}))?"
    r" ?(?P<unit>[%$€£¥]?)"
)
_DIGITS = {
    mark: re.compile(
        rf"([0-9]*|[1-9][0-9]{{0,2}}([{other}' ])[0-9]{{3}}(\2[0-9]{{3}})*)([{mark}][0-9]*)?"
    )
    for mark, other in (".,", ",.")
}
_PLAIN = re.compile(r"-?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?")


class Stored(str):
    """The text of a workbook's cell, with the exact number that it stands for."""

    number: float

    @classmethod
    def of(cls, text: str, number: float) -> "Stored":
        cell = cls(text)
        cell.number = number
        return cell


def to_number(cell: str, mark: DecimalMark) -> float | None:
    """The number in a cell, or None. Thousands may be grouped, and 5% is 0.05."""
    if isinstance(cell, Stored):
        return cell.number
    if _PLAIN.fullmatch(cell) and ("," if mark == "." else ".") not in cell:
        return float(cell.replace(",", "."))
    text = unicodedata.normalize("NFKC", cell) if "\xa0" in cell or "\u202f" in cell else cell
    text = text.strip().lower().replace("−", "-").replace("’", "'")
    if text in _WORDS:
        return _WORDS[text]
    if _NOT_FINITE.fullmatch(text):
        return float(text)
    if text.startswith("(") and text.endswith(")"):  # an accountant's minus
        text = "-" + text[1:-1]
    parts = _DRESSED.fullmatch(text)
    if not parts or not _DIGITS[mark].fullmatch(parts["digits"]):
        return None
    sign = parts["sign"] + parts["late_sign"]
    digits = re.sub(f"[^0-9{mark}]", "", parts["digits"]).replace(",", ".")
    power = int(parts["power"] or 0) - 2 * (parts["unit"] == "%")
    return float(f"{sign}{digits}e{power}") if len(sign) < 2 else None


def is_number(cell: str) -> bool:
    return to_number(cell, ".") is not None or to_number(cell, ",") is not None


def mark_shown_by(cells: Iterable[str]) -> DecimalMark | None:
    """The decimal mark of the first cell that can be read in only one way, as 1,234 cannot."""
    for cell in cells:
        if "." in cell or "," in cell:
            by_point, by_comma = to_number(cell, "."), to_number(cell, ",")
            if (by_point is None) != (by_comma is None):
                return "," if by_point is None else "."
    return None


def is_ambiguous(cell: str) -> bool:
    """Whether the cell is one number with a decimal point, and another with a decimal comma."""
    return ("." in cell or "," in cell) and to_number(cell, ".") != to_number(cell, ",")
