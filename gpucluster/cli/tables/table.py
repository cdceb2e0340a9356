"""The format-independent `Table` interface."""

import difflib
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..terminal import format_list, quote_text

NO_LABEL = -3
"""The label of a row with a missing value, as in `HDBSCAN`. Tables show it as an empty cell."""

LABEL_COLUMN = "cluster"

DATES = "dates or times"


class NumberFormat(NamedTuple):
    """A column's number format. Both fields are empty for plain numbers, such as -1.5."""

    decimal: str = ""
    unit: str = ""  # a percent or currency sign, or a duration's resolution


def normalize_text(text: str) -> str:
    """Normalize case, whitespace and Unicode form (NFKC)."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def make_unique_names(raw_names: Iterable[str]) -> list[str]:
    """Return unique names: "unnamed_2" for an empty one at index 2, and "x_2" for a second "x"."""
    stripped_names = [name.strip() for name in raw_names]
    reserved = set(stripped_names)
    names = dict[str, None]()
    for index, name in enumerate(stripped_names):
        stem = name = name or f"unnamed_{index}"
        occurrence = 1
        while name in names or (name != stripped_names[index] and name in reserved):
            occurrence += 1
            name = f"{stem}_{occurrence}"
        names[name] = None
    return list(names)


class Table(ABC):
    """Named columns of `n_samples` rows. Columns are addressed by index.

    The first `column_count` are the file's own. The others are the elements of its embeddings.
    """

    def __init__(self, source: str, names: list[str], n_samples: int, *, has_header: bool) -> None:
        self.source = source
        self.names = names
        self.n_samples = n_samples
        self.has_header = has_header
        self.notes: list[str] = []
        self.hint = ""  # appended to errors about missing rows or columns
        self.skipped_rows: dict[str, np.ndarray] = {}  # indices of non-data rows, by reason
        self._index_by_name = {name: index for index, name in enumerate(names)}
        self.has_comment_header = False
        self.column_count = len(names)
        self.elements: dict[int, range] = {}  # element indices, by embedding column
        self.decimal_separators: dict[int, str] = {}  # required by a saved model, by column

    @abstractmethod
    def load_columns(self, columns: Sequence[int], *, force_numeric: bool) -> dict[int, str]:
        """Prepare the numeric `columns` for `get_values`, and return why each other is excluded.

        With `force_numeric`, all `columns` are parsed as numbers.
        """

    @abstractmethod
    def get_values(self, rows: slice | np.ndarray, columns: Sequence[int]) -> np.ndarray:
        """Return read-only numbers: NaN for a missing value, infinity for a non-numeric cell."""

    @abstractmethod
    def get_cells(self, column: int, rows: slice = slice(None)) -> list[str]:
        """Return a column as strings, with "" for a missing value."""

    @abstractmethod
    def describe_row_location(self, row: int) -> str:
        """Return the row's location in the file, such as "line 12"."""

    @abstractmethod
    def write_with_labels(
        self, path: Path, suffix: str, labels: np.ndarray, feature_columns: Sequence[int]
    ) -> None:
        """Write the table with an added label column, in the format of `suffix`.

        Only `feature_columns` may change their type.
        """

    def get_number_format(self, column: int) -> NumberFormat:
        """Return the format of a loaded column."""
        return NumberFormat()

    def add_alias(self, name: str, column: int) -> None:
        self._index_by_name.setdefault(name, column)

    def add_elements(self, column: int, length: int) -> None:
        """Add the columns `name[0]`, `name[1]`... for an embedding column."""
        start = len(self.names)
        element_names = (f"{self.names[column]}[{index}]" for index in range(length))
        self.names = make_unique_names([*self.names, *element_names])
        self.elements[column] = range(start, start + length)
        self._index_by_name.update((self.names[j], j) for j in self.elements[column])

    def expand_embeddings(self, columns: Iterable[int]) -> list[int]:
        return [j for column in columns for j in self.elements.get(column, [column])]

    def get_file_column(self, column: int) -> int:
        """Return the embedding column of an element, and any other column itself."""
        return next((j for j, elements in self.elements.items() if column in elements), column)

    def get_stored_matrix(self, columns: Sequence[int]) -> np.ndarray | None:
        """Return the stored array that consists of exactly `columns`, or `None`."""
        return None

    def get_label_column_name(self) -> str:
        """Return an unused name, since the table may have the label column of an earlier run."""
        return make_unique_names([*map(normalize_text, self.names), LABEL_COLUMN])[-1]

    def find_column(self, name: str) -> int | None:
        if name in self._index_by_name:
            return self._index_by_name[name]
        matches = [
            i for i, other in enumerate(self.names) if normalize_text(other) == normalize_text(name)
        ]
        return matches[0] if len(matches) == 1 else None

    def get_column_index(self, name: str, required_by: str) -> int:
        if (index := self.find_column(name)) is not None:
            return index
        suggestions = difflib.get_close_matches(name, self.names, 1, 0.7)
        hint = f"Its columns are {format_list(map(quote_text, self.names), 12)}."
        raise ValueError(
            f"{required_by} needs the column {quote_text(name)}, which {self.source} lacks. "
            f"{f'Did you mean {quote_text(suggestions[0])}?' if suggestions else hint} {self.hint}"
        )
