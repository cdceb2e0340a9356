"""Parsing of formatted numbers. Python applies each pattern to a sample, and DuckDB to all rows."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from .database import quote_sql_string
from .table import DATES

_CELL_ERRORS = ("#div/0!", "#n/a", "#name?", "#null!", "#num!", "#ref!", "#value!")

NA_VALUES = frozenset({"", "na", "n/a", "<na>", "nan", "null", *_CELL_ERRORS})
"""Case-insensitive missing-value markers, valid in any column."""

NUMERIC_NA_VALUES = NA_VALUES | {"none"}

CURRENCIES = "$€£¥₹"

_UNITS = f"{CURRENCIES}%"
_REWRITES = (
    ("[\u00a0\u2009\u202f]", " "),
    ("[\u2212\u2013]", "-"),
    ("\u2019", "'"),
    (r"^\s+|\s+$", ""),
    (r"^\( ?(.*[0-9]) ?\)$", r"-\1"),  # accounting notation for negative numbers
    (r"^(.*[0-9])-$", r"-\1"),
)
_THOUSANDS_SEPARATORS = {".": ",", ",": "."}
_DATE = re.compile(r"\d+[-/.]\w+[-/.]\d+|\d+:\d\d|\d+\.? \w{3,9}\.? \d{4}|\w{3,9} \d+, \d{4}")
_CODE = re.compile(r"0[0-9]{3,}|[0-9]{16,}")


def _make_number_pattern(decimal_separator: str) -> str:
    thousands_separator = _THOUSANDS_SEPARATORS[decimal_separator]
    thousands = "|".join(
        f"(?:[{separator}][0-9]{{3}})+" for separator in (thousands_separator, " ", "'")
    )
    lakhs = (
        f"(?:[{thousands_separator}][0-9]{{2}})+,[0-9]{{3}}"
        if decimal_separator == "."
        else thousands
    )
    integer_part = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{thousands}|{lakhs}))"
    mantissa = f"(?:{integer_part}(?:[{decimal_separator}][0-9]*)?|[{decimal_separator}][0-9]+)"
    return f"[+-]?{mantissa}(?:[eE][+-]?[0-9]+)?"


_NUMBER_PATTERNS = {
    decimal_separator: re.compile(_make_number_pattern(decimal_separator))
    for decimal_separator in _THOUSANDS_SEPARATORS
}
_PLAIN_NUMBER = re.compile(r"-?[0-9]+(?:[.,][0-9]+)?")
_UNIT = re.compile(f"[{_UNITS}]")


def _normalize_number(cell: str) -> str:
    if _PLAIN_NUMBER.fullmatch(cell):
        return cell
    for pattern, replacement in ((f" ?[{_UNITS}] ?", ""), *_REWRITES):
        cell = re.sub(pattern, replacement, cell)
    return cell


def is_number(cell: str) -> bool:
    normalized = _normalize_number(cell)
    return any(pattern.fullmatch(normalized) for pattern in _NUMBER_PATTERNS.values())


def is_boolean(cell: str) -> bool:
    return cell.strip().lower() in ("true", "false")


def is_text(cell: str) -> bool:
    return cell.strip().lower() not in NUMERIC_NA_VALUES and not is_number(cell)


class ColumnProfile(NamedTuple):
    """The properties of a column, inferred from a sample of its cells."""

    non_numeric_kind: str = ""  # "text" or `DATES`; empty for numbers
    decimal_separator: str = ""  # empty unless the cells determine it
    ambiguous_value: str = ""  # a cell such as "1,234", whose value depends on the separator
    unit: str = ""
    is_code: bool = False  # has leading zeros, or more digits than float64 preserves
    is_integer: bool = False
    is_boolean: bool = False
    has_comma: bool = False


def infer_column_profile(sample: Sequence[str], na_values: Collection[str]) -> ColumnProfile:
    cells = [cell.strip() for cell in sample if cell.strip().lower() not in na_values]
    normalized = [_normalize_number(cell) for cell in cells if len(cell) < 400]
    matches = {
        decimal_separator: [*filter(pattern.fullmatch, normalized)]
        for decimal_separator, pattern in _NUMBER_PATTERNS.items()
    }
    point_count = len(matches["."])
    comma_count = len(matches[","])
    non_numeric_kind = ""
    if 10 * sum(map(is_boolean, cells)) > 9 * len(cells):
        return ColumnProfile(is_boolean=True)
    if 4 * max(point_count, comma_count) < len(cells):
        date_count = sum(_DATE.match(cell) is not None for cell in cells)
        non_numeric_kind = DATES if 2 * date_count > len(cells) else "text"
    with_separator = (cell for cell in matches["."] if "." in cell or "," in cell)
    units = Counter("".join(_UNIT.findall(cell)[:1]) for cell in cells)
    return ColumnProfile(
        non_numeric_kind,
        decimal_separator=""
        if point_count == comma_count or non_numeric_kind
        else "."
        if point_count > comma_count
        else ",",
        ambiguous_value=next(filter(_NUMBER_PATTERNS[","].fullmatch, with_separator), "")
        if point_count == comma_count
        else "",
        unit=max(units, key=units.__getitem__, default=""),
        is_code=all(map(str.isdigit, cells)) and any(map(_CODE.fullmatch, cells)),
        is_integer=all(cell.lstrip("-").isdigit() for cell in cells),
        has_comma=any("," in cell for numbers in matches.values() for cell in numbers),
    )


def make_plain_number_sql(column: str, decimal_separator: str) -> str:
    """Return SQL for an unformatted number, or NULL. It is far faster than `make_number_sql`."""
    if decimal_separator == ",":
        column = f"if(contains({column}, '.'), NULL, replace({column}, ',', '.'))"
    return f"try_cast({column} AS DOUBLE)"


def make_boolean_sql(column: str, na_values: Collection[str]) -> str:
    """Return SQL that gives 1 or 0, NaN for a missing value, and infinity for a non-boolean."""
    return f"""CASE
        WHEN {_make_is_na_sql(f"coalesce({column}, '')", na_values)} THEN 'nan'::DOUBLE
        ELSE coalesce(try_cast(trim({column}) AS BOOLEAN)::DOUBLE, 'inf')
    END"""


def _make_is_na_sql(column: str, na_values: Collection[str]) -> str:
    return f"lower(trim({column})) IN ({', '.join(map(quote_sql_string, sorted(na_values)))})"


def make_number_sql(
    column: str, decimal_separator: str, unit: str, na_values: Collection[str]
) -> str:
    """Return SQL that gives the number, NaN for a missing value, and infinity for a non-number."""
    plain = make_plain_number_sql(column, decimal_separator)
    normalized = column
    for pattern, replacement in ((f" ?[{unit}] ?", ""),) * bool(unit) + _REWRITES:
        arguments = f"{quote_sql_string(pattern)}, {quote_sql_string(replacement)}"
        normalized = f"regexp_replace({normalized}, {arguments}, 'g')"
    number_pattern = quote_sql_string(f"^{_make_number_pattern(decimal_separator)}$")
    number = f"regexp_extract({normalized}, {number_pattern})"
    digits = f"regexp_replace({number}, '[{_THOUSANDS_SEPARATORS[decimal_separator]} '']', '', 'g')"
    # In a column with "5%", "0.05" is ambiguous: it could mean 5% or 0.05%.
    lacks_unit = f"WHEN NOT contains({column}, '%') AND {plain} IS DISTINCT FROM 0 THEN 'inf'"
    return f"""CASE
        WHEN {column} IS NULL THEN 'nan'::DOUBLE
        WHEN isfinite({plain}) {f"AND {plain} = 0" * (unit == "%")} THEN {plain}
        WHEN {_make_is_na_sql(column, na_values)} THEN 'nan'
        {lacks_unit * (unit == "%")}
        ELSE coalesce(try_cast(replace({digits}, ',', '.') AS DOUBLE), 'inf')
    END"""
