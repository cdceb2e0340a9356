"""The feature matrix of a table's complete rows, computed in blocks of rows."""

import argparse
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...backend import get_backend
from ...data.blocks import iter_block_ranges
from ...data.streaming import plan_stream
from ..tables.number_format import NA_VALUES
from ..tables.table import NO_LABEL, Table, normalize_text
from ..terminal import format_count, format_list, quote_text
from .columns import ColumnSelection, parse_numeric_sentinels, select_columns
from .preprocessor import Preprocessor
from .sentinels import check_sentinels

MAX_CATEGORIES = 1000
_DOMINANT_VARIANCE_FRACTION = 0.9  # of the variance


def normalize_category(text: str) -> str:
    """Return the key shared by variants of a category. Only keys up to 2 characters keep case."""
    text = unicodedata.normalize("NFKC", text).strip()
    integer_part, point, fractional_part = text.partition(".")
    if point and integer_part.lstrip("-").isdigit() and not fractional_part.strip("0"):
        return integer_part
    return text if len(text) <= 2 else normalize_text(text).removesuffix(".")


def read_categories(
    table: Table, column: int, missing: Sequence[str]
) -> tuple[np.ndarray, list[str]]:
    """Return each row's code (-1 if missing), and each category's most frequent variant."""
    cells = table.get_cells(column)
    for row in (row for rows in table.skipped_rows.values() for row in rows):
        cells[row] = ""
    na_values = NA_VALUES | {normalize_text(normalize_category(word)) for word in missing}
    keys = {cell: normalize_category(cell) for cell, _ in Counter(cells).most_common()}
    spellings = {key: cell.strip() for cell, key in reversed(keys.items())}
    present = sorted(
        (key for key in spellings if normalize_text(key) not in na_values),
        key=_get_natural_sort_key,
    )
    code_by_key = {key: code for code, key in enumerate(present)}
    code_by_cell = {cell: code_by_key.get(key, -1) for cell, key in keys.items()}
    row_codes = np.fromiter(map(code_by_cell.__getitem__, cells), np.int32, len(cells))
    return row_codes, [spellings[key] for key in present]


def _get_natural_sort_key(key: str) -> tuple[int, str]:
    return (len(key) if key.isdigit() else 0), key


class Features:
    """The rows of `table` that have a value in each selected column, encoded by `preprocessor`.

    An empty category list in `preprocessor` is fitted from the data. `encode_block` indexes the
    complete rows only. `required_masks` maps the names of additional required columns to the masks
    of the rows that have a value.
    """

    def __init__(
        self,
        table: Table,
        selection: ColumnSelection,
        preprocessor: Preprocessor,
        required_masks: dict[str, np.ndarray] | None = None,
    ) -> None:
        self.table = table
        self.selection = selection
        self.preprocessor = preprocessor
        self.notes: list[str] = []
        self.missing_counts: dict[str, int] = {}
        is_complete = np.ones(table.n_samples, bool)
        for rows in table.skipped_rows.values():
            is_complete[rows] = False
        is_data = is_complete.copy()
        for name, has_value in (required_masks or {}).items():
            self.missing_counts[name] = int((is_data & ~has_value).sum())
            is_complete &= has_value
        self._codes = [
            self._encode_categories(j, name, is_data, is_complete)
            for j, name in zip(selection.categorical, list(preprocessor.categories), strict=True)
        ]
        self._scan_numeric_columns(is_data, is_complete)
        if not preprocessor.places:
            declared_values = parse_numeric_sentinels(
                preprocessor.missing + preprocessor.not_missing
            )
            check_sentinels(table, selection.numeric, self._extremes, declared_values)
        self.n_samples = int(is_complete.sum())
        self.row_indices = (
            None if self.n_samples == table.n_samples else np.flatnonzero(is_complete)
        )
        self._check_complete_row_count(int(is_data.sum()))

    def _encode_categories(
        self, column: int, name: str, is_data: np.ndarray, is_complete: np.ndarray
    ) -> np.ndarray:
        codes, categories = read_categories(self.table, column, self.preprocessor.missing)
        self.missing_counts[name] = int((is_data & (codes < 0)).sum())
        is_complete &= codes >= 0
        if not self.preprocessor.categories[name]:
            if len(categories) > MAX_CATEGORIES:
                raise ValueError(
                    f"--categorical: {quote_text(name)} has {len(categories):,} distinct values; "
                    f"the limit is {MAX_CATEGORIES:,}. Names and free text are not categorical."
                )
            self.preprocessor.categories[name] = categories
            return codes
        code_by_key = {
            normalize_category(text): i for i, text in enumerate(self.preprocessor.categories[name])
        }
        if unseen := [text for text in categories if normalize_category(text) not in code_by_key]:
            self.notes.append(
                f"The model has not seen {format_list(map(quote_text, unseen), 5)} in "
                f"{quote_text(name)}. Those rows are equidistant from all of its categories."
            )
        return np.array(
            [*(code_by_key.get(normalize_category(text), -1) for text in categories), -1]
        )[codes]

    def _scan_numeric_columns(self, is_data: np.ndarray, is_complete: np.ndarray) -> None:
        """Find missing values, extremes, and each column's mean and variance in complete rows."""
        columns = self.selection.numeric
        sentinels = parse_numeric_sentinels(self.preprocessor.missing)
        missing_counts = np.zeros(len(columns), np.int64)
        count = 0
        origin = 0.0
        mean = np.zeros(len(columns))
        sum_of_squares = np.zeros(len(columns))
        minima = np.full(len(columns), np.inf)
        maxima = -minima
        for start, stop in iter_block_ranges(self.table.n_samples, 8 * max(len(columns), 1)):
            block = self.table.get_values(slice(start, stop), columns)
            rows = slice(start, stop)
            is_invalid = ~np.isfinite(block)
            for value in sentinels:
                is_invalid |= block == value
            if is_invalid.any():
                self._check_cells(start, np.isinf(block) & ~np.isin(block, sentinels))
                missing_counts += is_invalid[is_data[rows]].sum(axis=0)
                is_complete[rows] &= ~is_invalid.any(axis=1)
            is_valid = ~is_invalid if is_invalid.any() else True
            minima = np.minimum(minima, block.min(axis=0, initial=np.inf, where=is_valid))
            maxima = np.maximum(maxima, block.max(axis=0, initial=-np.inf, where=is_valid))
            if self.preprocessor.places:
                self._check_cells(
                    start, ~is_invalid & (abs(block - [0, 90]) > [90, 270]), "degrees"
                )
            if not len(block := block if is_complete[rows].all() else block[is_complete[rows]]):
                continue
            # Subtracting one row avoids cancellation, and gives a constant column variance 0.
            origin = origin if count else block[0].astype(np.float64)
            with np.errstate(over="ignore", invalid="ignore"):
                offsets = block - origin
                offsets -= (block_mean := offsets.mean(axis=0))
                fraction = len(block) / (count + len(block))
                sum_of_squares += (
                    np.einsum("ij,ij->j", offsets, offsets)
                    + (block_mean - mean) ** 2 * count * fraction
                )
                mean = mean + (block_mean - mean) * fraction
                count = count + len(block)
        self._extremes = np.array([minima, maxima])
        self.means = mean + origin
        self.variances = sum_of_squares / max(count, 1)
        self.missing_counts = (
            dict(zip(self.preprocessor.numeric, missing_counts.tolist(), strict=True))
            | self.missing_counts
        )
        self.missing_counts = {name: count for name, count in self.missing_counts.items() if count}

    def _check_cells(self, start: int, is_invalid: np.ndarray, expected: str = "numbers") -> None:
        if not is_invalid.any():
            return
        row, index = np.argwhere(is_invalid)[0].tolist()
        column = self.selection.numeric[index]
        row = start + row
        (cell,) = self.table.get_cells(column, slice(row, row + 1))
        if expected == "degrees":
            expected = f"degrees of {('latitude', 'longitude')[index]}"
        raise ValueError(
            f"the column {quote_text(self.table.names[column])} should hold {expected}, but "
            f"{self.table.describe_row_location(row)} of {self.table.source} has "
            f"{quote_text(cell.strip())}. Correct the cell, pass its value to --missing, or pass "
            "the column to --exclude or --categorical."
        )

    def _check_complete_row_count(self, row_count: int) -> None:
        if 2 * self.n_samples >= row_count and self.n_samples:
            return
        sparsest_column = max(
            self.missing_counts, key=self.missing_counts.__getitem__, default=None
        )
        explanation = ""
        if sparsest_column is not None:
            missing_rows = format_count(self.missing_counts[sparsest_column], "row")
            explanation = (
                f" {quote_text(sparsest_column)} has no value in {missing_rows} of {row_count:,}; "
                "--exclude removes a column from a fit."
            )
        if not self.n_samples:
            raise ValueError(f"no row of {self.table.source} is complete.{explanation}")
        self.notes.append(f"Most rows have no label.{explanation}")

    def fit_scaling(self) -> None:
        """Store the scaling to mean 0 and, for each column that is not constant, variance 1."""
        if not np.isfinite(self.variances).all():
            raise ValueError(
                "--scale: a column's variance overflows. Check for a missing-value sentinel (see "
                "--missing)."
            )
        self.preprocessor.means = self.means.tolist()
        self.preprocessor.spreads = np.sqrt(
            np.where(self.variances > 0, self.variances, 1)
        ).tolist()

    def describe_dominant_column(self) -> str | None:
        """Return a note if one unscaled column has most of the total variance."""
        if self.preprocessor.means or self.preprocessor.places or not self.selection.numeric:
            return None
        rows = slice(None) if self.row_indices is None else self.row_indices
        one_hot = [
            1 - ((np.bincount(codes[rows]) / self.n_samples) ** 2).sum() for codes in self._codes
        ]
        variances = np.append(self.variances, one_hot)
        if np.count_nonzero(variances) < 2 or not np.isfinite(variances.sum()):
            return None
        if (fraction := self.variances.max() / variances.sum()) < _DOMINANT_VARIANCE_FRACTION:
            return None
        return (
            f"{quote_text(self.preprocessor.numeric[self.variances.argmax()])} has "
            f"{min(fraction, 0.999):.1%} of the variance, so it dominates the result. --scale "
            "weights the columns equally."
        )

    def encode_block(self, start: int, stop: int) -> np.ndarray:
        """Return the features of the complete rows `start:stop`."""
        rows = slice(start, stop) if self.row_indices is None else self.row_indices[start:stop]
        numbers = self.table.get_values(rows, self.selection.numeric)
        return self.preprocessor.encode_rows(numbers, [codes[rows] for codes in self._codes])

    def get_matrix(self) -> Any:
        """Return the estimator's input. It may be lazy, so index it only as `X[start:stop]`."""
        stored = self.table.get_stored_matrix(self.selection.numeric)
        if stored is not None and self.row_indices is None and self.preprocessor.is_identity:
            return stored
        rows = _LazyFeatureMatrix(self)
        return rows if plan_stream([rows], get_backend("cpu")) else rows[:]

    def expand_to_all_rows(self, labels: np.ndarray) -> np.ndarray:
        """Return a label for every table row, with `NO_LABEL` for the incomplete ones."""
        all_labels = np.full(self.table.n_samples, NO_LABEL, np.int32)
        all_labels[slice(None) if self.row_indices is None else self.row_indices] = labels
        return all_labels


class _LazyFeatureMatrix:
    """A streaming source that encodes rows on demand, without materializing the matrix."""

    def __init__(self, features: Features) -> None:
        self._features = features
        self.dtype = features.encode_block(0, 1).dtype
        self.shape = features.n_samples, features.preprocessor.n_features

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        first, last, _ = rows.indices(len(self))
        X = np.empty((last - first, self.shape[1]), self.dtype)
        for start, stop in iter_block_ranges(len(X), 8 * self.shape[1]):
            X[start:stop] = self._features.encode_block(first + start, first + stop)
        return X

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Materialize the matrix for an estimator that cannot stream, after its memory check."""
        return self[:].astype(dtype or self.dtype, copy=False)


def fit_preprocessor(
    table: Table,
    options: argparse.Namespace,
    coordinates: str | None,
    selection: ColumnSelection | None = None,
    required_masks: dict[str, np.ndarray] | None = None,
) -> Features:
    """Fit a `Preprocessor` as `options` specify, and return the features that it encodes.

    `coordinates` is the coordinate system for --lat and --lon.
    """
    selection = selection or select_columns(table, options, {})
    if not selection.numeric and not selection.categorical:
        reasons = (
            f"{quote_text(table.names[j])} ({reason})" for j, reason in selection.excluded.items()
        )
        raise ValueError(
            f"{table.source} has no feature column, only {format_list(reasons, 6)}. Select columns "
            f"with --columns or --categorical. {table.hint}"
        )
    preprocessor = Preprocessor(
        [table.names[j] for j in selection.numeric],
        {table.names[j]: [] for j in selection.categorical},
        places=coordinates,
        missing=options.missing,
        not_missing=options.not_missing,
        number_formats=[list(table.get_number_format(j)) for j in selection.numeric],
    )
    features = Features(table, selection, preprocessor, required_masks)
    if options.scale and selection.numeric:
        features.fit_scaling()
    if note := features.describe_dominant_column():
        features.notes.append(note)
    return features
