"""Selection of the feature columns, and detection of identifiers, dates and row numbers."""

import argparse
import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ...data.blocks import iter_block_ranges
from ..tables.table import DATES, LABEL_COLUMN, Table
from ..terminal import quote_text

_LABEL_COLUMN_NAME = re.compile(rf"{LABEL_COLUMN}(_\d+)?", re.I)
_ID_NAME = re.compile(r"(?i:(^|[\W_])id$|^id[\W_]|^_*index|^unnamed)|[a-z]I[Dd]$")
_ENTITIES = (
    "account|client|cust|customer|device|employee|household|invoice|member|participant|patient|"
    "person|product|respondent|shop|store|student|subject|user"
)
_NUMBERED_ENTITIES = f"{_ENTITIES}|card|item|movie|order|phone|record|row|serial|session|ticket"
# Matched against the lowercase words of a name. These are identifiers even if values repeat.
_IDENTIFIER_NAME = re.compile(
    rf"(\b(id|uid|code|sku)| (key|no|nr))( \d+)?$|^id\b"
    rf"|\b({_NUMBERED_ENTITIES}) ?(id|no|num|number)$"
    rf"|^(zip|zipcode|postcode|phone|index|idx|index level \d+|{_ENTITIES})$"
)
_UNNAMED = re.compile(r"unnamed_\d+|Unnamed: [\d.]+")
_DATE_WORDS = "date|datetime|timestamp|datum|born|dob|created|updated|joined"
_DATE_NAME = re.compile(rf"(?i:(^|[\W_])({_DATE_WORDS})($|[\W_])|_at$)|[a-z]Date$")
_DATE_RANGES = (2e4, 6e4), (6e8, 3e9), (6e11, 3e12)  # a spreadsheet's days; Unix seconds and ms
_MAX_SAMPLE_ELEMENTS = 2**19


class ColumnSelection(NamedTuple):
    numeric: list[int]
    categorical: list[int]
    excluded: dict[int, str]  # the reason, by column index


def resolve_column_names(table: Table, flag_values: Sequence[str], flag: str) -> list[int]:
    """Return the indices of the columns in `flag_values`.

    A name that contains a comma must be quoted, or be the flag's whole value.
    """
    names: list[str] = []
    for text in flag_values:
        is_single_name = table.find_column(text) is not None
        names += [text] if is_single_name else next(csv.reader([text], skipinitialspace=True), [""])
    columns = list(dict.fromkeys(table.get_column_index(name, flag) for name in names))
    if elements := [j for j in columns if j >= table.column_count]:
        embedding = quote_text(table.names[table.get_file_column(elements[0])])
        raise ValueError(f"{flag} takes the embedding {embedding} only as a whole.")
    return columns


def parse_numeric_sentinels(texts: Sequence[str]) -> list[float]:
    """Return the values of the `texts` that parse as numbers."""
    numbers = []
    for text in texts:
        with suppress(ValueError):
            numbers.append(float(text.replace(",", ".").replace("\u2212", "-")))
    return numbers


def select_columns(
    table: Table, options: argparse.Namespace, reserved: dict[int, str]
) -> ColumnSelection:
    """Select the requested columns, or else all feature columns that are not `reserved`."""
    categorical = resolve_column_names(table, options.categorical, "--categorical")
    reasons = (
        dict.fromkeys(resolve_column_names(table, options.exclude, "--exclude"), "excluded")
        | reserved
    )
    if options.lat is not None:
        requested = [
            table.get_column_index(options.lat, "--lat"),
            table.get_column_index(options.lon, "--lon"),
        ]
        if requested[0] == requested[1]:
            raise ValueError("--lat and --lon name the same column.")
    else:
        requested = resolve_column_names(table, options.columns, "--columns")
    if conflicts := [j for j in requested + categorical if j in reasons]:
        name = quote_text(table.names[conflicts[0]])
        raise ValueError(f"{name} cannot be both used and {reasons[conflicts[0]]}.")
    remaining = [j for j in range(table.column_count) if j not in reasons and j not in categorical]
    if requested:
        numeric = [j for j in requested if j not in categorical]
        table.load_columns(numeric, force_numeric=True)
        reasons |= dict.fromkeys(set(remaining) - set(numeric), "not asked for")
    else:
        label_columns = [j for j in remaining if _LABEL_COLUMN_NAME.fullmatch(table.names[j])]
        reasons |= dict.fromkeys(label_columns, "earlier labels")
        reasons |= table.load_columns(
            [j for j in remaining if j not in reasons], force_numeric=False
        )
        candidates = [
            j for j in remaining if reasons.get(j, "codes") == "codes" and j not in table.elements
        ]
        reasons |= _find_non_feature_columns(
            table, candidates, parse_numeric_sentinels(options.missing)
        )
        numeric = [j for j in remaining if j not in reasons]
    return ColumnSelection(
        table.expand_embeddings(numeric), categorical, dict(sorted(reasons.items()))
    )


def sample_values(table: Table, columns: Sequence[int]) -> np.ndarray:
    max_rows = max(200, _MAX_SAMPLE_ELEMENTS // max(len(columns), 1))
    return table.get_values(slice(0, None, -(-table.n_samples // max_rows)), columns)


def _find_non_feature_columns(
    table: Table, columns: list[int], missing: list[float]
) -> dict[int, str]:
    """Return exclusion reasons by column. Only candidates from a sample are read in full."""
    reasons = {}
    head = table.get_values(slice(0, 200), columns)
    for j, head_values, sample in zip(
        columns, head.T, sample_values(table, columns).T, strict=True
    ):
        name = table.names[j]
        values = sample[np.isfinite(sample) & ~np.isin(sample, missing)]
        if not len(values):
            values = _read_column(table, j)
            if np.isin(values, missing).all():
                reasons[j] = "empty"
        elif _are_dates(name, values):
            reasons[j] = DATES
        elif _may_be_row_numbers(head_values[np.isfinite(head_values)], values):
            values = _read_column(table, j)
            if _are_row_numbers(name, values[np.isfinite(values)]):
                reasons[j] = "row numbers"
        if j not in reasons and (reason := _find_role_by_name(table, j, values, len(sample))):
            reasons[j] = reason
    return reasons


def _find_role_by_name(table: Table, column: int, values: np.ndarray, sample_size: int) -> str:
    """Return the exclusion reason that the column's name, or lack of one, implies, or ""."""
    name = table.names[column]
    is_unnamed = not table.has_header or _UNNAMED.fullmatch(name)
    if is_unnamed and column and len(values) <= 2 and 5 * len(values) < sample_size:
        return "stray cells"
    words = " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    named_columns = (
        j for j, column_name in enumerate(table.names) if not _UNNAMED.fullmatch(column_name)
    )
    if column < next(named_columns, 0):
        return "index"
    is_identifier = _IDENTIFIER_NAME.search(words) and not (values % 1).any()
    # A name such as "smoker_no" or "member" above 0 and 1 is an indicator.
    return "identifiers" if is_identifier and not np.isin(values, (0, 1)).all() else ""


def _read_column(table: Table, column: int) -> np.ndarray:
    block_ranges = iter_block_ranges(table.n_samples, len(table.names))
    parts = (table.get_values(slice(*block_range), [column])[:, 0] for block_range in block_ranges)
    return np.concatenate([part[~np.isnan(part)] for part in parts])


def _are_dates(name: str, values: np.ndarray) -> bool:
    """Test for YYYYMMDD integers, or for an offset from an epoch under a date-like `name`."""
    minimum = values.min()
    maximum = values.max()
    if minimum > 19000100 and maximum < 21001232 and len(values) >= 5 and not (values % 1).any():
        months = values // 100 % 100
        days = values % 100
        return bool(((months >= 1) & (months <= 12) & (days >= 1) & (days <= 31)).all())
    return bool(_DATE_NAME.search(name)) and any(
        low < minimum <= maximum < high for low, high in _DATE_RANGES
    )


def _is_consecutive(values: np.ndarray) -> bool:
    """Test whether at least 90% of the differences are +1, or at least 90% are -1."""
    differences = np.diff(values)
    return (
        len(differences) >= 4 and max((differences == 1).mean(), (differences == -1).mean()) >= 0.9
    )


def _may_be_row_numbers(head_values: np.ndarray, sample: np.ndarray) -> bool:
    if (sample % 1).any():
        return False
    return _is_consecutive(head_values) or len(np.unique(sample)) == len(sample)


def _are_row_numbers(name: str, values: np.ndarray) -> bool:
    if (values % 1).any():
        return False
    if _is_consecutive(values):
        return True
    differences = np.diff(np.sort(values))
    is_shuffled = len(values) >= 20 and (differences == 1).all()
    return bool(is_shuffled or (_ID_NAME.search(name) and differences.all()))
