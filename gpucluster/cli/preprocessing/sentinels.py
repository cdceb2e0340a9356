"""Detection of missing-value sentinels, such as -9999."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from ..tables.table import Table
from ..terminal import format_list, quote_text
from .columns import sample_values

_SENTINEL_MAGNITUDES = [
    *(float(f"{'9' * count}.{tail}") for count in range(2, 16) for tail in ("", "9", "99", "999")),
    *(float(digit * count) for digit in "78" for count in range(3, 10)),
    *(10.0**count - offset for count in range(3, 10) for offset in (2, 3)),
    *(2.0**bits - offset for bits in (15, 16, 31, 32, 63) for offset in (0, 1)),
    999.25,  # the null value of well logs
]
_MIN_HUGE_MAGNITUDE = 1e20  # the fill values of netCDF and of rasters
_MIN_RARE_MAGNITUDE = 999
_MIN_DISTINCT_VALUES = 8


def check_sentinels(
    table: Table, columns: Sequence[int], extremes: np.ndarray, declared_values: Collection[float]
) -> None:
    """Raise `ValueError` for a likely sentinel that is not in `declared_values`.

    `extremes` has each column's minimum and maximum, which a sample of the rows may lack.
    """
    candidates: dict[float, dict[str, bool]] = {}
    for j, sample, bounds in zip(columns, sample_values(table, columns).T, extremes.T, strict=True):
        values, counts = np.unique(
            np.append(sample, bounds.astype(sample.dtype)), return_counts=True
        )
        counts -= np.isin(values, bounds.astype(sample.dtype))
        is_usable = np.isfinite(values) & ~np.isin(
            values, np.array(list(declared_values), sample.dtype)
        )
        for candidate, is_conclusive in _iter_sentinel_candidates(
            values[is_usable], counts[is_usable]
        ):
            candidates.setdefault(float(str(candidate)), {})[table.names[j]] = is_conclusive
    sentinels = [
        value for value, names in candidates.items() if len(names) > 1 or any(names.values())
    ]
    if sentinels:
        value = max(sentinels, key=lambda value: len(candidates[value]))
        text = f"{value:.15g}" if float(f"{value:.15g}") == value else repr(value)
        delimiter = "=" if "e" in text else " "  # argparse parses -1e+30 as a flag
        raise ValueError(
            f"{text} looks like a missing-value sentinel: it is far from the other values in "
            f"{format_list(map(quote_text, candidates[value]), 3)}. Pass "
            f"--missing{delimiter}{text} if it is one, or else --not-missing{delimiter}{text}."
        )


def _iter_sentinel_candidates(
    values: np.ndarray, counts: np.ndarray
) -> Iterator[tuple[np.floating, bool]]:
    """Yield each suspect extreme of sorted `values`, and whether one column is enough evidence."""
    magnitudes = abs(values)
    is_conventional = np.isin(magnitudes, np.array(_SENTINEL_MAGNITUDES, values.dtype))
    is_conventional |= magnitudes >= _MIN_HUGE_MAGNITUDE
    if len(values) < 2:
        return
    for end, inner in (0, slice(1, None)), (-1, slice(-1)):
        value = values[end]
        # A second sentinel, such as -9998 beside -9999, must not hide the first.
        others = values[inner][~(is_conventional[inner] & is_conventional[end])]
        if value == 0 or not len(others):
            continue
        span = float(others[-1]) - float(others[0])
        gap = abs(float(others[end]) - float(value))
        is_frequent = counts[end] >= max(2, counts.sum() / 1000)
        is_isolated = len(others) > 2 and gap > span / 2 and gap >= 4 * span / (len(others) - 1)
        is_only_negative = value < 0 <= others[0]
        is_far = gap > 2 * span and (len(others) >= _MIN_DISTINCT_VALUES or gap > 10 * span > 0)
        if is_conventional[end] and (
            is_only_negative or (is_far and (value < 0 or value >= _MIN_RARE_MAGNITUDE))
        ):
            yield value, True
        elif is_frequent and is_isolated:
            is_distant = gap > span and len(others) >= _MIN_DISTINCT_VALUES
            yield value, bool(is_only_negative or (is_conventional[end] and is_distant))
