"""The encoding of a table's columns as features, which is saved with the model."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

EARTH_RADIUS = 6_371_008.8
"""The mean radius in meters."""

SPHERICAL_COORDINATES = "radians"
CARTESIAN_COORDINATES = "metres"
"""Saved values of `Preprocessor.places`: (latitude, longitude) for haversine, else 3-D points."""

EXTRAS_KEY = "command_line"


@dataclass
class Preprocessor:
    """The field names are keys of saved models, so they must not change."""

    numeric: list[str]
    categories: dict[str, list[str]] = field(default_factory=dict)  # of each one-hot column
    means: list[float] | None = None  # `None` unless the numeric columns are scaled
    spreads: list[float] | None = None  # the standard deviations that go with `means`
    places: str | None = None  # the coordinate system, for latitude and longitude columns
    missing: list[str] = field(default_factory=list)
    not_missing: list[str] = field(default_factory=list)
    number_formats: list[list[str]] | None = None  # (decimal separator, unit) by numeric column

    @property
    def names(self) -> list[str]:
        return [*self.numeric, *self.categories]

    @property
    def n_features(self) -> int:
        one_hot = sum(map(len, self.categories.values()))
        return len(self.numeric) + (self.places == CARTESIAN_COORDINATES) + one_hot

    @property
    def is_identity(self) -> bool:
        return not (self.categories or self.means or self.places)

    def encode_rows(self, numbers: np.ndarray, codes: list[np.ndarray]) -> np.ndarray:
        """Return the features of `numbers` and of category `codes`. Code -1 encodes as zeros."""
        if self.places:
            angles = np.radians(numbers, dtype=np.float64)
            return (
                angles
                if self.places == SPHERICAL_COORDINATES
                else EARTH_RADIUS * compute_unit_vectors(angles)
            )
        if self.means:
            numbers = ((numbers - self.means) / self.spreads).astype(numbers.dtype, copy=False)
        sizes = map(len, self.categories.values())
        one_hot = [code[:, None] == np.arange(k) for code, k in zip(codes, sizes, strict=True)]
        return np.hstack([numbers, *one_hot]) if one_hot else numbers

    def decode_centers(self, centers: np.ndarray) -> list[dict[str, Any]]:
        """Return `centers` in the file's units, with the most frequent category of each column.

        Geographic centers must be in Cartesian coordinates.
        """
        start = len(self.numeric)
        numbers = centers[:, :start]
        if self.places:
            x, y, z = centers.T
            numbers = np.degrees([np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)]).T
        elif self.means:
            numbers = numbers * self.spreads + self.means
        decoded = [dict(zip(self.numeric, row, strict=True)) for row in numbers.tolist()]
        for name, categories in self.categories.items():
            modal_codes = centers[:, start : start + len(categories)].argmax(axis=1)
            for center, code in zip(decoded, modal_codes, strict=True):
                center[name] = categories[code]
            start += len(categories)
        return decoded

    def to_extras(self) -> dict[str, Any]:
        return {EXTRAS_KEY: asdict(self)}


def compute_unit_vectors(angles: np.ndarray) -> np.ndarray:
    """Return 3-D unit vectors for rows of (latitude, longitude) in radians."""
    latitude, longitude = angles.T
    cos_latitude = np.cos(latitude)
    return np.column_stack(
        [cos_latitude * np.cos(longitude), cos_latitude * np.sin(longitude), np.sin(latitude)]
    )


def _is_string_list(items: Any) -> bool:
    return isinstance(items, list) and all(isinstance(item, str) for item in items)


def _is_number_list(items: Any, count: int) -> bool:
    if not isinstance(items, list) or len(items) != count:
        return False
    return all(isinstance(item, int | float) and math.isfinite(item) for item in items)


def _is_number_format_list(items: Any, count: int) -> bool:
    if not isinstance(items, list) or len(items) != count:
        return False
    return all(
        _is_string_list(item) and len(item) == 2 and item[0] in ("", ".", ",") for item in items
    )


def _is_valid_preprocessor(preprocessor: Preprocessor, n_features: int) -> bool:
    if not isinstance(preprocessor.categories, dict) or not all(preprocessor.categories.values()):
        return False
    lists = (
        preprocessor.numeric,
        preprocessor.missing,
        preprocessor.not_missing,
        *preprocessor.categories.values(),
    )
    if not all(map(_is_string_list, lists)):
        return False
    count = len(preprocessor.numeric)
    scaling = (preprocessor.means, preprocessor.spreads)
    if scaling != (None, None) and not (
        all(_is_number_list(part, count) for part in scaling)
        and min(preprocessor.spreads or [1]) > 0
    ):
        return False
    if preprocessor.number_formats is not None and not _is_number_format_list(
        preprocessor.number_formats, count
    ):
        return False
    if preprocessor.places is not None and not (
        preprocessor.places in (SPHERICAL_COORDINATES, CARTESIAN_COORDINATES)
        and count == 2
        and not (preprocessor.categories or preprocessor.means)
    ):
        return False
    return (
        len(set(preprocessor.names)) == len(preprocessor.names)
        and preprocessor.n_features == n_features
    )


def read_preprocessor(extras: dict[str, Any], n_features: int, source: str) -> Preprocessor | None:
    """Return the validated preprocessor in `extras`, or `None` for a model saved from Python."""
    if EXTRAS_KEY not in extras:
        return None
    try:
        preprocessor = Preprocessor(**extras[EXTRAS_KEY])
    except TypeError:
        preprocessor = None
    if preprocessor is None or not _is_valid_preprocessor(preprocessor, n_features):
        raise ValueError(
            f"{source} is corrupt or from a newer gpucluster: its column metadata does not match "
            "its model."
        )
    return preprocessor
