"""Exclusion of non-feature rows, columns and values, and a model's saved number formats."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import gpucluster
from gpucluster.cli.preprocessing import columns
from gpucluster.persistence import load_with_extras
from tests.support.cli import (
    GROUPS,
    X,
    format_csv,
    load_features,
    run_expecting_error,
    run_expecting_success,
    run_json_report,
    write_text,
)

pytestmark = [pytest.mark.cpu_only, pytest.mark.usefixtures("working_directory")]

VALUES = np.random.default_rng(0).integers(10, 99, (30, 3))
SHOPS = [[f"shop {index}", *row] for index, row in enumerate(VALUES)]


def make_total(title, start=0, stop=30):
    return [title, *VALUES[start:stop].sum(axis=0)]


def add_subtotals(title, is_leading=False, bounds=(0, 10, 11, 23, 30)):
    rows = []
    for region, start, stop in zip("NSEW", bounds, bounds[1:], strict=False):
        total = [make_total(title.format(region), start, stop)]
        rows += total + SHOPS[start:stop] if is_leading else SHOPS[start:stop] + total
    return rows


TOTAL_LAYOUTS = {
    "leading total": [make_total("Grand Total"), *SHOPS],
    "leading total without a keyword": [make_total("World"), *SHOPS],
    "stale leading total": [["Total", 9000, "", ""], *SHOPS],
    "subtotals": [*add_subtotals("{} Total"), make_total("Grand Total")],
    "leading subtotals": [make_total("All regions"), *add_subtotals("Total {}", True)],
    "repeated title": add_subtotals("Zwischensumme"),
    "untitled subtotals": [*add_subtotals(""), make_total("")],
    "group headings": [make_total("World"), *add_subtotals("Region {}", True)],
    "nested subtotals": [
        *add_subtotals("{} total", bounds=(0, 5, 12)),
        make_total("Inland total", 0, 12),
        *add_subtotals("{} sum", bounds=(12, 20, 30)),
        make_total("Coast total", 12, 30),
        make_total("Total"),
    ],
    "pivot margin of means": [*SHOPS, ["All", *VALUES.mean(axis=0)]],
}


@pytest.mark.parametrize("layout", TOTAL_LAYOUTS)
def test_total_rows_are_excluded(layout):
    rows = TOTAL_LAYOUTS[layout]
    write_text("t.csv", format_csv([["shop", "a", "b", "c"], *rows]))
    features, matrix = load_features("t.csv")
    assert_array_equal(matrix, VALUES)
    assert len(features.table.skipped_rows["with totals"]) == len(rows) - len(VALUES)


@pytest.mark.parametrize("titles", [["Total Energies", *"abcdefghi"], ["Poor", "Fair", "Average"]])
def test_data_rows_are_not_detected_as_totals(titles):
    generator = np.random.default_rng(0)
    ratings = generator.integers(1, 6, (600, 2))
    for values in (
        ratings,
        ratings - 3,
        np.repeat(ratings, 2, axis=0),
        generator.normal(99, 1, (99, 2)),
    ):
        write_text(
            "t.csv",
            format_csv([["n", "a", "b"], *([generator.choice(titles), *v] for v in values)]),
        )
        assert_array_equal(load_features("t.csv")[1], values)


@pytest.mark.parametrize(
    "name, reason",
    [
        *((name, "identifiers") for name in ("customer_id", "StoreID", "userid", "Invoice No.")),
        *((name, "identifiers") for name in ("ID", "subject", "zip code", "index")),
        *((name, "index") for name in ("", "Unnamed: 0")),
        *((name, None) for name in ("paid", "acid", "index of wealth", "customers", "NO", "key")),
    ],
)
def test_repeated_identifiers_are_excluded(name, reason):
    identifiers = np.random.default_rng(0).integers(500, 510, 30)
    write_text("t.csv", format_csv([[name, "a", "b"], *zip(identifiers, *X.T, strict=True)]))
    assert load_features("t.csv")[0].selection.excluded == ({0: reason} if reason else {})


def test_parquet_index_and_durations_are_excluded():
    frame = pd.DataFrame(X, pd.Index(GROUPS * 1.5, name="depth"), ["a", "b"])
    frame["wait"] = pd.to_timedelta(GROUPS, unit="h")
    frame["month"] = pd.period_range("2020-01", periods=30, freq="M")[GROUPS]
    frame.to_parquet("t.parquet")
    expected = {"wait": "dates or times", "month": "dates or times", "depth": "index"}
    assert run_json_report("fit kmeans t.parquet -k 3")["left_out"] == expected
    assert_array_equal(load_features("t.parquet --columns depth")[1][:, 0], GROUPS * 1.5)


@pytest.mark.parametrize(
    "sentinel, row_indices",
    [(-9999, [7]), (-99.9, [7]), (99999, [7]), (9.96921e36, [7]), (-200, [3, 7]), (999, [3, 7])],
)
def test_sentinel_in_one_column_raises(sentinel, row_indices):
    values = VALUES.astype(float)
    values[row_indices, 1] = sentinel
    write_text("t.csv", format_csv([["a", "b", "c"], *values]))
    message = run_expecting_error("fit kmeans t.csv")
    assert f"{sentinel} looks like a missing-value sentinel" in message and 'in "b".' in message
    assert load_features(f"t.csv --missing={sentinel}")[0].missing_counts == {"b": len(row_indices)}
    assert_array_equal(load_features(f"t.csv --not-missing={sentinel}")[1], values)


def test_adjacent_sentinels_are_detected_outside_the_sample(monkeypatch):
    monkeypatch.setattr(columns, "_MAX_SAMPLE_ELEMENTS", 1)
    values = np.random.default_rng(0).normal(size=(1000, 1)).astype(np.float32)
    values[[501, 502], 0] = -9999, -9998
    np.save("t.npy", values)
    assert "--missing -9999" in run_expecting_error("fit kmeans t.npy")
    assert "--missing -9998" in run_expecting_error("fit kmeans t.npy --missing -9999")


def test_valid_extremes_are_not_detected_as_sentinels():
    prices = np.tile([199, 249, 299, 399, 499, 999], 5)
    signs = np.tile([-1, 0, 1], 10)
    outlier = np.append(VALUES[1:, 0], 5000)
    np.save("t.npy", np.column_stack([prices, signs, outlier, np.append(VALUES[1:, 0] // 20, 99)]))
    assert load_features("t.npy")[1].shape == (30, 4)


def write_column(name, cells):
    write_text(name, format_csv([["shop", "sales"], *(["s", cell] for cell in cells)], "\t"))


@pytest.mark.parametrize(
    "fit_cells, flags, new_cells",
    [
        (["11.000", "13.000", "88.000", "93.000"], "--decimal ,", ["12.000", "90.000"]),
        (["11.000,5", "13.000", "88.000", "93.000"], "", ["12.000", "90.000"]),
        (["11000", "13000", "88000", "93000"], "--decimal ,", ["12.000", "90.000"]),
        (["11,000.5", "13,000", "88,000", "93,000"], "", ["12,000", "90,000"]),
        (["1,5", "1,7", "8,8", "9,3"], "", ["1,250", "9,000"]),
        (["$11", "$13", "$88", "$93"], "", ["12", "90"]),
        (["11%", "13%", "88%", "93%"], "", ["0", "90 %", "12%"]),
    ],
)
def test_predict_uses_saved_number_format(fit_cells, flags, new_cells):
    write_column("fit.tsv", fit_cells)
    write_column("new.tsv", new_cells)
    run_expecting_success(f"fit kmeans fit.tsv -k 2 {flags} --save m -o fit.npy")
    run_expecting_success("predict m new.tsv -o new.npy")
    assert_array_equal(np.load("new.npy")[:2], np.load("fit.npy")[[0, -1]])


@pytest.mark.parametrize(
    "fit_format, new_format, message",
    [
        ("{}%", "0.{}", '"sales" in "%", but new.tsv has it without a unit'),
        ("0.{}", "{}%", '"sales" without a unit, but new.tsv has it in "%"'),
        ("${}", "€{}", '"sales" in "$", but new.tsv has it in "€"'),
        ("{},5", "{}.5", "give --decimal ."),
        ("1,0{}.5", "{},5", "give --decimal ,"),
    ],
)
def test_predict_rejects_another_number_format(fit_format, new_format, message):
    write_column("fit.tsv", map(fit_format.format, [11, 13, 88, 93]))
    write_column("new.tsv", map(new_format.format, [12, 90]))
    run_expecting_success("fit kmeans fit.tsv -k 2 --save m")
    assert message in run_expecting_error("predict m new.tsv")
    if "--decimal" in message:
        run_expecting_success(f"predict m new.tsv {message.removeprefix('give')}")


def test_predict_checks_the_units_of_typed_columns():
    write_column("fit.tsv", ["11%", "13%", "88%", "93%"])
    run_expecting_success("fit kmeans fit.tsv -k 2 --save m")
    pd.DataFrame({"sales": [0.12]}).to_parquet("new.parquet")
    assert "without a unit" in run_expecting_error("predict m new.parquet")
    for unit in "ms", "us":
        waits = pd.to_timedelta(X[:, 1].round(), unit="s").as_unit(unit)
        pd.DataFrame({"wait": waits}).to_parquet(f"{unit}.parquet")
    run_expecting_success("fit kmeans ms.parquet -k 2 --columns wait --save m")
    assert 'has it in "us"' in run_expecting_error("predict m us.parquet")


@pytest.mark.parametrize("delimiter, names", [(",", ["# a", "b"]), (" ", ["#", "a"])])
def test_released_model_of_a_comment_header_still_predicts(delimiter, names):
    np.savetxt("t.txt", X, delimiter=delimiter, header=delimiter.join("ab"))
    run_expecting_success("fit kmeans t.txt -k 3 --scale --save m -o fit.npy")
    model, extras = load_with_extras("m")
    del extras["command_line"]["number_formats"]
    gpucluster.save(
        model, "m", extras={"command_line": extras["command_line"] | {"numeric": names}}
    )
    run_expecting_success("predict m t.txt -o new.npy")
    assert_array_equal(np.load("new.npy"), np.load("fit.npy"))
