"""Output files: validated before the computation, and written atomically after it."""

import argparse
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from ...files import check_writable, is_same_file, write_atomically
from ..preprocessing.features import Features
from ..tables.readers import STANDARD_INPUT, WORKBOOK_SUFFIXES
from ..tables.table import LABEL_COLUMN, NO_LABEL

_TABLE_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet", ".npy")
_FIGURE_SUFFIXES = (".png", ".svg", ".pdf")
_OUTPUT_FLAGS = {"output": "-o", "save": "--save", "plot": "--plot"}


def _match_suffix(path: str, suffixes: tuple[str, ...]) -> str:
    return next((suffix for suffix in suffixes if path.lower().endswith(suffix)), "")


def _get_output_paths(options: argparse.Namespace) -> dict[str, str]:
    paths = {flag: getattr(options, name, None) for name, flag in _OUTPUT_FLAGS.items()}
    return {flag: path for flag, path in paths.items() if path is not None}


def _is_input(path: str, input_path: str) -> bool:
    """Test for the file that is redirected to standard input, or one in an input directory."""
    if input_path == STANDARD_INPUT:
        with suppress(OSError):
            return os.path.samestat(os.stat(path), os.fstat(sys.stdin.fileno()))
    is_part = path.lower().endswith(".parquet") and os.path.isdir(input_path)
    return is_part and Path(path).resolve().is_relative_to(Path(input_path).resolve())


def check_outputs(options: argparse.Namespace) -> None:
    reserved_paths = {"the input": options.file, "the model": getattr(options, "model", None)}
    for flag, path in _get_output_paths(options).items():
        for role, other_path in reserved_paths.items():
            if other_path is not None and is_same_file(path, other_path):
                raise ValueError(f"{flag} {path} would overwrite {role}. Choose another path.")
        if _is_input(path, options.file):
            raise ValueError(f"{flag} {path} would change the input. Choose another path.")
        reserved_paths[f"the file of {flag}"] = path
        suffixes = {"-o": _TABLE_SUFFIXES, "--plot": _FIGURE_SUFFIXES}.get(flag)
        if suffixes and not _match_suffix(path, suffixes):
            raise ValueError(f"{flag} {path} must end in one of {', '.join(suffixes)}.")
        if not suffixes and _match_suffix(
            path, _TABLE_SUFFIXES + _FIGURE_SUFFIXES + WORKBOOK_SUFFIXES
        ):
            raise ValueError(
                f"--save writes a model, but {path} has a table or figure suffix; see -o."
            )
        check_writable(path)


def write_outputs(
    options: argparse.Namespace,
    features: Features,
    labels: np.ndarray,
    model: Any = None,
    draw_plot: Callable[[Any], object] | None = None,
) -> list[str]:
    """Write the requested files and return their paths. `draw_plot` takes a matplotlib figure."""
    output_paths = _get_output_paths(options)
    with ExitStack() as stack:
        temporary_paths = {
            flag: stack.enter_context(write_atomically(path)) for flag, path in output_paths.items()
        }
        if "-o" in output_paths:
            _write_labels(
                features,
                labels,
                temporary_paths["-o"],
                _match_suffix(output_paths["-o"], _TABLE_SUFFIXES),
            )
        if "--save" in output_paths:
            from ...persistence import save

            save(
                model.set_params(verbose=0),
                temporary_paths["--save"],
                extras=features.preprocessor.to_extras(),
            )
            if not hasattr(model, "predict"):
                features.notes.append(
                    f"{options.algorithm} cannot label new rows: the model is for gpucluster.load."
                )
        if draw_plot and "--plot" in output_paths:
            from matplotlib.figure import Figure

            figure = Figure((9, 6.5), layout="constrained")
            draw_plot(figure)
            figure.savefig(
                temporary_paths["--plot"], format=output_paths["--plot"][-3:].lower(), dpi=120
            )
    return list(output_paths.values())


def _write_labels(features: Features, labels: np.ndarray, path: Path, suffix: str) -> None:
    table = features.table
    labels = features.expand_to_all_rows(labels)
    if suffix == ".npy":
        with path.open("wb") as file:
            np.save(file, labels)
        if features.row_indices is not None:
            features.notes.append(f"Rows without a label have {NO_LABEL} in the .npy file.")
        return
    table.write_with_labels(path, suffix, labels, features.selection.numeric)
    if (name := table.get_label_column_name()) != LABEL_COLUMN:
        features.notes.append(f"The table has a column {LABEL_COLUMN}, so the new one is {name}.")
