"""`gpucluster predict`."""

import argparse
import time
import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from ...backend import check_device
from ...persistence import load_with_extras
from ..output.files import check_outputs, write_outputs
from ..output.report import print_report
from ..output.summary import describe_clusters, describe_input
from ..preprocessing.columns import ColumnSelection, select_columns
from ..preprocessing.features import Features
from ..preprocessing.preprocessor import Preprocessor, read_preprocessor
from ..tables.number_format import CURRENCIES
from ..tables.readers import open_table
from ..tables.table import NumberFormat, Table
from ..terminal import format_count, format_list, get_verbosity, quote_text


def _check_unit(table: Table, column: int, expected: str) -> None:
    """Raise if the unit is not `expected`. A currency sign does not scale, so it may be omitted."""
    actual = table.get_number_format(column).unit
    if actual == expected or ({actual, expected} <= {"", *CURRENCIES} and "" in (actual, expected)):
        return
    values = table.get_values(slice(None), [column])
    if values[np.isfinite(values)].any():  # 0 is the same in any unit
        expected, actual = (
            f"in {quote_text(unit)}" if unit else "without a unit" for unit in (expected, actual)
        )
        raise ValueError(
            f"the model was fitted on {quote_text(table.names[column])} {expected}, but "
            f"{table.source} has it {actual}. Use the same unit as in the training file."
        )


def _load_numbers(
    table: Table, columns: list[int], preprocessor: Preprocessor, decimal: str | None
) -> None:
    """Load `columns` in the saved number formats. `decimal` overrides their decimal separator."""
    formats = {
        column: NumberFormat(*item)
        for column, item in zip(columns, preprocessor.number_formats or [], strict=False)
    }
    if decimal is None:
        table.decimal_separators = {
            column: number_format.decimal for column, number_format in formats.items()
        }
    file_columns = list(dict.fromkeys(map(table.get_file_column, columns)))
    if extra_columns := sorted(set(table.expand_embeddings(file_columns)) - set(columns)):
        embedding = table.get_file_column(extra_columns[0])
        raise ValueError(
            f"{quote_text(table.names[embedding])} in {table.source} holds lists of "
            f"{len(table.elements[embedding]):,} numbers, more than the model was fitted on."
        )
    table.load_columns(file_columns, force_numeric=True)
    for column, number_format in formats.items():
        _check_unit(table, column, number_format.unit)


def _select_columns_by_name(
    table: Table, preprocessor: Preprocessor, decimal: str | None
) -> ColumnSelection:
    indices = [table.find_column(name) for name in preprocessor.names]
    if None in indices and not table.has_header and len(table.names) == len(indices):
        table.notes.append(
            f"The columns are taken as {format_list(map(quote_text, preprocessor.names))}."
        )
        columns = list(range(len(indices)))
    elif table.has_comment_header and preprocessor.names[0] == "#" and indices[0] is None:
        # Version 0.1.0 saved the marker of "# x y" as a name, and each name for the next column.
        columns = [
            0,
            *(table.get_column_index(name, "the model") + 1 for name in preprocessor.names[1:]),
        ]
    else:
        columns = [table.get_column_index(name, "the model") for name in preprocessor.names]
    numeric = columns[: len(preprocessor.numeric)]
    categorical = columns[len(preprocessor.numeric) :]
    _load_numbers(table, numeric, preprocessor, decimal)
    unused_columns = sorted(
        set(range(table.column_count)) - set(map(table.get_file_column, columns))
    )
    return ColumnSelection(numeric, categorical, dict.fromkeys(unused_columns, "not in the model"))


def _select_columns_by_index(
    table: Table, n_features: int, options: argparse.Namespace
) -> ColumnSelection:
    """Select the columns for a model that stores `n_features` but no column names."""
    if len(table.names) == n_features and not (options.columns or table.elements):
        table.load_columns(range(n_features), force_numeric=True)
        return ColumnSelection(list(range(n_features)), [], {})
    selection = select_columns(table, options, {})
    if len(selection.numeric) != n_features:
        names = format_list((quote_text(table.names[j]) for j in selection.numeric), 8)
        raise ValueError(
            f"the model takes {format_count(n_features, 'column')}, and {table.source} has "
            f"{len(selection.numeric)}: {names}. --columns names them in the model's order."
        )
    return selection


def _load_model(options: argparse.Namespace) -> tuple[Any, Preprocessor | None]:
    model, extras = load_with_extras(options.model, device=options.device)
    if not hasattr(model, "predict"):
        raise ValueError(
            f"{options.model} holds {type(model).__name__}, which cannot label new rows. Fit all "
            "rows together, or choose another algorithm, such as kmeans, birch or hdbscan."
        )
    preprocessor = read_preprocessor(extras, model.n_features_in_, options.model)
    if preprocessor is None and hasattr(model, "feature_names_in_"):
        preprocessor = Preprocessor(model.feature_names_in_.tolist())
    if preprocessor and options.columns:
        raise ValueError(f"--columns cannot be used: {options.model} stores its column names.")
    return model.set_params(device=options.device, verbose=get_verbosity()), preprocessor


def run_command(options: argparse.Namespace) -> None:
    check_outputs(options)
    check_device(options.device)
    model, preprocessor = _load_model(options)
    if preprocessor:
        options.missing = preprocessor.missing + options.missing
        options.not_missing = preprocessor.not_missing + options.not_missing
    with open_table(options) as table:
        if preprocessor:
            selection = _select_columns_by_name(table, preprocessor, options.decimal)
        else:
            selection = _select_columns_by_index(table, model.n_features_in_, options)
            preprocessor = Preprocessor([table.names[j] for j in selection.numeric])
        preprocessor = replace(
            preprocessor, missing=options.missing, not_missing=options.not_missing
        )
        features = Features(table, selection, preprocessor)
        X = features.get_matrix()
        start_time = time.perf_counter()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "X does not have valid feature names")
            labels = np.asarray(model.predict(X))
        report = {
            "model": options.model,
            **describe_input(features),
            **describe_clusters(labels),
            "device": model._select_prediction_backend(X).name,
            "seconds": time.perf_counter() - start_time,
            "wrote": write_outputs(options, features, labels),
            "notes": table.notes + features.notes,
        }
    if options.output is None:
        report["notes"].append("-o writes each row's label to a file.")
    print_report(report, options.json)
