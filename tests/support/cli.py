"""Running the command line in this process, and the small table that its tests use."""

import contextlib
import csv
import io
import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from gpucluster.cli import main
from gpucluster.cli.parser import parse_arguments
from gpucluster.cli.preprocessing.features import fit_preprocessor
from gpucluster.cli.tables.readers import open_table

GROUPS = np.arange(30) % 3
_NOISE = np.random.default_rng(0).normal(size=(30, 2))
X = np.round(np.array([[-8, 1500], [0, 3000], [8, 1500]])[GROUPS] + _NOISE * [0.4, 30], 2)
HEADER = ["id", "name", "seen", "size", "price", "color"]
ROWS = [
    [f"{i + 1:04}", f"Zoë, no. {i}", f"2024-03-{i + 1:02}", f"{x:.2f}", f"{y:.2f}", color]
    for i, ((x, y), color) in enumerate(zip(X, ["red", "green", "blue"] * 10, strict=True))
]


def format_csv(rows, delimiter=",", **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def write_text(name, text):
    Path(name).write_bytes(text.encode())


def read_csv_rows(name, delimiter=","):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


def replace_cell(row, column, cell):
    """Return the header and rows, with one cell replaced by `cell`."""
    rows = [list(cells) for cells in ROWS]
    rows[row][HEADER.index(column)] = cell
    return [HEADER, *rows]


def run_command(command):
    stdout = io.StringIO()
    stderr = io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            status = main(shlex.split(command))
        except SystemExit as exit_request:
            status = exit_request.code
    return status, stdout.getvalue(), stderr.getvalue()


def run_expecting_success(command):
    status, stdout, stderr = run_command(command)
    assert (status, stderr) == (0, "")
    return stdout


def run_json_report(command):
    return json.loads(run_expecting_success(f"{command} --json"), parse_constant=pytest.fail)


def run_expecting_error(command):
    status, stdout, stderr = run_command(command)
    assert status and not stdout
    assert stderr.startswith("gpucluster: error: ") and stderr.count("\n") == 1
    return stderr


def load_features(arguments):
    """Return the `Features` and the matrix that `fit` would cluster."""
    options = parse_arguments(["fit", "kmeans", *shlex.split(arguments)])
    with open_table(options) as table:
        features = fit_preprocessor(table, options, None)
        return features, features.get_matrix()
