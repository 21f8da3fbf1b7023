"""Numbers as people and spreadsheets write them."""

import math
import re

from serving.simulation.traces.rows import Cell

_BLANKS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")  # between thousands
_WHOLE = re.compile(r"(\d{1,15})(?:[.,]0{1,2})?|([1-9]\d{0,2}(?:,\d{3}){1,4})(?:\.0+)?", re.ASCII)
_EXPONENT = re.compile(r"\d(\.\d+)?[eE]\+?0?\d")
_COMMA_MAY_GROUP = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_POINT_GROUPS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+(,\d*)?")


def count(cell: Cell) -> int:
    if _EXPONENT.fullmatch(cell.text) and float(cell.text).is_integer():
        return int(float(cell.text))
    if not (match := _WHOLE.fullmatch(_BLANKS.sub("", cell.text))):
        raise cell.error("write a whole number, in digits alone")
    return int(match[1] or match[2].replace(",", ""))


def amounts(cells: list[Cell]) -> list[float]:
    """A whole column, since only its other values can tell what the comma in 1,250 is."""
    with_comma = [cell for cell in cells if "," in cell.text]
    decimal_comma = any(not _COMMA_MAY_GROUP.fullmatch(cell.text) for cell in with_comma)
    if with_comma and not decimal_comma and not any("." in cell.text for cell in cells):
        raise with_comma[0].error("the comma could mark decimals or thousands; write it without")
    return [_amount(cell, decimal_comma) for cell in cells]


def _amount(cell: Cell, decimal_comma: bool) -> float:
    text = _BLANKS.sub("", cell.text)
    if decimal_comma and "." in text and not _POINT_GROUPS.fullmatch(text):
        raise cell.error("other rows have a decimal comma; use the same mark in all")
    thousands = "." if decimal_comma else ","
    try:
        value = float(text.replace(thousands, "").replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise cell.error("write a number, 0 or above")
    return value
