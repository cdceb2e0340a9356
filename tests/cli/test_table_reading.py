"""Each variant of a table gives the clean file's matrix, or an error that names the cause."""

import csv
import datetime
import gzip
import re
import shlex
import tracemalloc
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from numpy.testing import assert_allclose, assert_array_equal

from gpucluster.backend import get_backend
from gpucluster.cli.output import summary
from gpucluster.cli.preprocessing import columns
from gpucluster.data import blocks
from gpucluster.selection import scoring
from tests.support.cli import (
    HEADER,
    ROWS,
    X,
    format_csv,
    load_features,
    replace_cell,
    run_expecting_error,
    run_json_report,
    write_text,
)

pytestmark = [pytest.mark.cpu_only, pytest.mark.usefixtures("working_directory")]

CLEAN_CSV = format_csv([HEADER, *ROWS])
TOTALS = [f"{total:.2f}" for total in X.sum(axis=0)]


def format_table_with(format_value, delimiter=","):
    rows = [[*row[:3], *map(format_value, x), row[5]] for row, x in zip(ROWS, X, strict=True)]
    return format_csv([HEADER, *rows], delimiter)


def format_european(value, thousands_separator="."):
    return f"{value:_.2f}".replace(".", ",").replace("_", thousands_separator)


def format_table_with_dates(format_value, name="seen"):
    days = [datetime.date.fromisoformat(row[2]) for row in ROWS]
    return format_csv([[name, "size", "price"], *zip(map(format_value, days), *X.T, strict=True)])


CSV_VARIANTS = {
    "clean": CLEAN_CSV,
    "BOM and CRLF": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "mixed line ends": CLEAN_CSV.replace("\n", "\r", 3).replace("\n", "\r\n", 3),
    "tabs": format_csv([HEADER, *ROWS], "\t"),
    "bars": format_csv([HEADER, *ROWS], "|"),
    "all quoted": format_csv([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "spaces after commas": re.sub(r",(?! )", ", ", CLEAN_CSV),
    "decimal commas": format_table_with(lambda x: format_european(x, ""), ";"),
    "quoted decimal commas": format_table_with(lambda x: format_european(x, "")),
    "nothing but decimal commas": format_csv([["a", "b"], *X], ";").replace(".", ","),
    "thousands points": format_table_with(format_european, ";"),
    "thousands spaces": format_table_with(lambda x: format_european(x, "\u202f"), ";"),
    "thousands commas": format_table_with("{:,.2f}".format),
    "money": format_table_with(lambda x: f"${x:,.2f}" if x > 0 else f"(${-x:,.2f})"),
    "percent": format_table_with(lambda x: f"{x} %".replace("-", "\u2212")),
    "exponents": format_table_with("{:.8E}".format),
    "title": "Sales, by shop\n\n" + CLEAN_CSV,
    "padded title": "Sales;;;;;\nYear;2024;;;;\n" + format_table_with(format_european, ";"),
    "units": format_csv([HEADER, ["", "", "", "cm", "EUR", ""], *ROWS]),
    "footnote": CLEAN_CSV + "\nSource: the till\n",
    "totals": format_csv([HEADER, *ROWS, ["Total", "", "", *TOTALS, ""]]),
    "stale totals": format_csv([HEADER, *ROWS, ["", "Grand total", "", "", 99_000, ""]]),
    "totals and means": format_csv(
        [HEADER, *ROWS, ["Sum", "", "", *TOTALS], ["Mean", "", "", *X.mean(axis=0)]]
    ),
    "a firm named Total": format_csv([["a", "b", "c"], *(["Total", *x] for x in X)]),
    "a grade named Average": format_csv([["a", "b", "c"], *(["Average", *x] for x in X)]),
    "bare totals": format_csv([HEADER, *ROWS, ["", "", "", *TOTALS, ""]]),
    "empty rows": format_csv([HEADER, *ROWS[:5], [], [""] * 6, ["  "], *ROWS[5:], [""] * 6]),
    "short rows": format_csv([HEADER, *(row[:5] for row in replace_cell(2, "name", "a\nb")[1:])]),
    "trailing separators": format_csv([HEADER, *([*row, ""] for row in ROWS)]),
    "stray quotes": CLEAN_CSV.replace("red", '5" nail'),
    "no header": format_csv(ROWS),
    "repeated and empty names": format_csv([["", "x", "X", "x", "x", ""], *ROWS]),
    "pandas' names": format_csv([["", 0, 1], *([i * 2, *x] for i, x in enumerate(X))]),
    "years as names": format_csv([["land", 2023, 2024], *(["Peru", *x] for x in X)]),
    "earlier labels": format_csv(
        [[*HEADER, "Cluster"], *([*r, i % 3] for i, r in enumerate(ROWS))]
    ),
    "shuffled ids": format_csv([["n", "a", "b"], *([i * 7 % 30, *x] for i, x in enumerate(X))]),
    "postcodes": format_csv([["zip", "a", "b"], *([f"0{i % 4}139", *x] for i, x in enumerate(X))]),
    "dates with points": format_table_with_dates("{:%d.%m.%Y}".format),
    "dates as digits": format_table_with_dates("{:%Y%m%d}".format),
    "dates as days": format_table_with_dates(lambda day: 45000 + day.day // 3, "Order date"),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_give_the_same_matrix(variant):
    write_text("t.csv", CSV_VARIANTS[variant])
    assert_array_equal(load_features("t.csv")[1], X)


AMBIGUOUS_FILES = [
    (format_csv(X, ";").replace(".", ","), "--separator ';'", X),
    ("100 200\n300 400\n", "--separator space", [[100, 200], [300, 400]]),
    (format_csv(X, " ").replace(".", ","), "--separator space", X),
    ('a,b\n"1,234",5\n"2,500",7\n', "--decimal .", [[1234, 5], [2500, 7]]),
    ("a;b\n1.234;5\n2.500;7\n", "--decimal ,", [[1234, 5], [2500, 7]]),
    ('a,b\n1.234,"1,2"\n2.500,"3,4"\n', "--decimal .", [[1.234, 1.2], [2.5, 3.4]]),
    ("a,b\nx,1,5\ny,2,7\n", "--header 1", [[1, 5], [2, 7]]),
    ("0,1,2\n5,3,8\n2,9,4\n", "--header 1", [[5, 3, 8], [2, 9, 4]]),
    ("0,1,2\n5,3,8\n", "--no-header", [[0, 1, 2], [5, 3, 8]]),
]


@pytest.mark.parametrize("text, flag, expected", AMBIGUOUS_FILES)
def test_ambiguity_error_names_the_flag_that_resolves_it(text, flag, expected):
    write_text("t.csv", text)
    assert flag in run_expecting_error("fit kmeans t.csv")
    assert_array_equal(load_features(f"t.csv {flag}")[1], expected)


def test_header_is_detected_despite_notes_in_extra_columns():
    write_text("t.csv", "a,b,,,\n1.5,2,,,\n3,4,ask,Bo,soon\n5,6,,,\n")
    assert load_features("t.csv")[0].preprocessor.names == ["a", "b"]


def test_decimal_separator_is_inferred_from_other_columns():
    write_text("t.csv", "a;b\n1.234;0,5\n2.500;7\n")
    assert_array_equal(load_features("t.csv")[1], [[1234, 0.5], [2500, 7]])


@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman"])
def test_non_utf8_file_requires_encoding_flag(encoding):
    Path("t.csv").write_text(CLEAN_CSV, encoding)
    assert "--encoding" in run_expecting_error("fit kmeans t.csv")
    assert_array_equal(load_features(f"t.csv --encoding {encoding}")[1], X)


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "t.csv is empty"),
        ("a,b\n", "no rows of data"),
        ("a,b\nx,y\n", 'no feature column, only "a" (text), "b" (text)'),
        ("a,b\n1,\n,2\n", "no row of t.csv is complete"),
        ("a,b\n1,2\n\n3,4,5\n6,7\n", "line 4 of t.csv has 3 fields where 2 are expected"),
        ('a,b\n1,2\n3,"x\n6,7\n', "a quote on line 3"),
        ('a,b\n1,2\n4\n5,6\n3,"x\n6,7\n', "a quote on line 5"),
        (format_csv(replace_cell(20, "size", "inf")), '"size" should hold numbers, but line 22'),
    ],
)
def test_malformed_table_raises(text, message):
    write_text("t.csv", text)
    assert message in run_expecting_error("fit kmeans t.csv")


def test_non_numeric_cell_is_reported_by_line_and_can_be_declared_missing():
    rows = replace_cell(20, "price", "ask")
    rows[3][1] = "two\nlines"
    write_text("t.csv", "Title\n\n" + format_csv([*rows[:9], [], *rows[9:]]))
    assert '"price" should hold numbers, but line 26 of t.csv has "ask"' in run_expecting_error(
        "fit kmeans t.csv"
    )
    features, matrix = load_features("t.csv --missing ask")
    assert_array_equal(matrix, np.delete(X, 20, axis=0))
    assert features.missing_counts == {"price": 1}


def test_non_numeric_cell_is_detected_outside_the_sample():
    values = np.random.default_rng(0).normal(size=(20_000, 2)).astype(str)
    values[19_001, 1] = "n.d."
    write_text("t.csv", format_csv([["a", "b"], *values]))
    assert 'line 19003 of t.csv has "n.d."' in run_expecting_error("fit kmeans t.csv")


def test_blank_lines_in_a_single_column_are_rows():
    write_text("t.csv", "a\n1.5\n\n4\r\nx\n7\n")
    assert "line 5" in run_expecting_error("fit kmeans t.csv")
    assert load_features("t.csv --missing x")[0].row_indices.tolist() == [0, 2, 4]


def test_excluded_columns_are_reported_and_can_be_requested():
    report = run_json_report("fit kmeans shop.csv -k 3")
    assert report["columns"] == ["size", "price"]
    reasons = {"id": "row numbers", "name": "text", "seen": "dates or times", "color": "text"}
    assert report["left_out"] == reasons
    requested = load_features("shop.csv --columns ' PRICE ,id'")[1]
    assert_array_equal(requested, np.column_stack([X[:, 1], np.arange(1, 31)]))
    assert_array_equal(load_features("shop.csv --exclude size")[1], X[:, 1:])
    assert 'Did you mean "price"?' in run_expecting_error("fit kmeans shop.csv --columns prices")
    assert 'line 2 of shop.csv has "red"' in run_expecting_error(
        "fit kmeans shop.csv --columns color"
    )


def test_sentinel_shared_by_columns_raises():
    values = abs(X) / [1, 50]
    values[[3, 9], 0] = values[[9, 20], 1] = -200
    write_text("t.csv", format_csv([["a", "b"], *values], ";").replace(".", ","))
    assert "--missing -200" in run_expecting_error("fit kmeans t.csv")
    features, matrix = load_features("t.csv --missing -200")
    assert_array_equal(matrix, np.delete(values, [3, 9, 20], axis=0))
    assert features.missing_counts == {"a": 2, "b": 2}
    assert_array_equal(load_features("t.csv --not-missing -200")[1], values)


def test_ratings_zeros_and_saturation_are_not_detected_as_sentinels():
    generator = np.random.default_rng(0)
    column_pairs = [
        generator.integers(0, 2, (200, 2)),
        generator.choice([1, 2, 3, 4, 5], (200, 2)),
        generator.choice([1, 2, 3, 5], (200, 2)),
        generator.integers(0, 2, (200, 2)) * generator.uniform(900, 1000, (200, 2)),
        np.minimum(generator.normal(200, 50, (200, 2)), 255),
    ]
    np.save("t.npy", np.hstack(column_pairs))
    assert load_features("t.npy")[1].shape == (200, 10)


def test_categories_ignore_case_and_spaces():
    write_text("t.csv", format_csv(replace_cell(3, "color", " RED ")).replace("green", "NA", 1))
    features, matrix = load_features("t.csv --categorical color")
    assert features.preprocessor.categories == {"color": ["blue", "green", "red"]}
    expected = np.hstack([X, np.eye(3)[2 - np.arange(30) % 3]])
    assert_array_equal(matrix, np.delete(expected, 1, axis=0))


def test_paths_are_not_glob_patterns():
    Path("a=1").mkdir()
    for name, rows in ("a=1/t[1]", X), ("a=1/t1", -X):
        pl.DataFrame(rows, ["it's", 'a "b"; --']).write_parquet(f"{name}.parquet")
        Path(f"{name}.TSV.GZ").write_bytes(gzip.compress(format_csv(rows, "\t").encode()))
    assert_array_equal(load_features("a=1/t[1].parquet")[1], X)
    assert_array_equal(load_features("a=1/t[1].TSV.GZ")[1], X)
    assert "no such file" in run_expecting_error("fit kmeans a=1/*.parquet")


def test_parquet_types():
    frame = pl.DataFrame(ROWS, HEADER, orient="row").with_columns(
        pl.col("seen").str.to_date(),
        pl.col("size").cast(pl.Float64).shift(1),
        pl.col("price").cast(pl.Decimal(10, 2)),
        flag=True,
        tags=["a", "b"],
    )
    frame.write_parquet("t.parquet")
    features, matrix = load_features("t.parquet")
    assert_array_equal(matrix, np.column_stack([X[:-1, 0], X[1:, 1], np.ones(29)]))
    assert len(features.selection.excluded) == 5


def test_read_workbook():
    with xlsxwriter.Workbook("t.xlsx") as workbook:
        workbook.add_worksheet("Read me").write_column(0, 0, ["Notes", "None so far"])
        sheet = workbook.add_worksheet("Data")
        sheet.write(0, 0, "Sales")
        sheet.write_row(2, 1, ["day", "tiny", "typed", "exact"])
        day = workbook.add_format({"num_format": "dd/mm/yy"})
        for i, (x, y) in enumerate(X):
            sheet.write(3 + i, 1, datetime.date(2024, 3, 1 + i), day)
            sheet.write_row(3 + i, 2, [x * 1e-12, format_european(y), 1.125 + i % 2])
    assert '--sheet chooses another: "Data"' in run_expecting_error("fit kmeans t.xlsx")
    assert '"Read me", "Data"' in run_expecting_error("fit kmeans t.xlsx --sheet 3")
    expected = np.column_stack([X * [1e-12, 1], 1.125 + np.arange(30) % 2])
    assert_allclose(load_features("t.xlsx --sheet data")[1], expected, 1e-15)
    assert "row 4 of t.xlsx" in run_expecting_error("fit kmeans t.xlsx --sheet 2 --columns day")


def test_read_numpy_arrays():
    np.savez("one.npz", points=X, y=np.arange(30) % 3)
    np.savez("two.npz", a=X, b=-X)
    np.save("column.npy", X[:, 0].astype(">f4"))
    np.save("records.npy", np.rec.fromarrays([*X.T, ["a"] * 30], names="size,price,name"))
    for arguments in "one.npz", "two.npz --array a", "records.npy":
        assert_array_equal(load_features(arguments)[1], X)
    assert_array_equal(load_features("column.npy")[1], X[:, :1].astype(np.float32))
    assert_array_equal(load_features("one.npz --columns 1,y")[1][:, 0], X[:, 1])
    assert "--array" in run_expecting_error("fit kmeans two.npz")
    np.save("cube.npy", np.ones((2, 2, 2)))
    assert "(2, 2, 2)" in run_expecting_error("fit kmeans cube.npy")
    np.save("objects.npy", np.array([{}]))
    assert "Python objects" in run_expecting_error("fit kmeans objects.npy")


@pytest.mark.parametrize("suffix", ["npy", "npz", "parquet", "xlsx", "csv.gz", "csv"])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04\xff\x00", b"\x93NUMPY\x01\x00v"])
def test_corrupt_file_error_names_the_file(suffix, content):
    Path(f"t.{suffix}").write_bytes(content)
    assert f"t.{suffix}" in run_expecting_error(f"fit kmeans {shlex.quote(f't.{suffix}')}")


def test_memory_mapped_array_is_read_in_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "MAX_BLOCK_ELEMENTS", 2**15)
    monkeypatch.setattr(columns, "_MAX_SAMPLE_ELEMENTS", 2**14)
    monkeypatch.setattr(summary, "_MAX_SAMPLE_ELEMENTS", 2**15)
    values = np.random.default_rng(0).normal(1000, 1, (30_000, 100)).astype(np.float32)
    np.save("t.npy", values)
    load_features("shop.csv")
    labels = np.arange(len(values)) % 2
    # `read_labels` allocates fixed-size tables, which would hide a copy of so few rows.
    labeling = scoring.read_labels(labels, get_backend("cpu"))
    monkeypatch.setattr(scoring, "read_labels", lambda *args: labeling)
    scoring.compute_cluster_means(values, labels)  # loads the kernels
    tracemalloc.start()
    features, matrix = load_features("t.npy")
    clusters = summary.describe_centers(labels, features.preprocessor, matrix, None)["clusters"]
    sample, mask = summary.sample_rows(matrix, labels > 0, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert isinstance(matrix, np.memmap)
    assert peak < values.size  # the size of a boolean mask
    assert_allclose(features.variances, values.var(axis=0, dtype=float), 1e-12)
    assert_allclose([*clusters[1]["centre"].values()], values[1::2].mean(axis=0, dtype=float))
    assert_array_equal(sample, values[mask])
    assert len(sample) == 2000 and labels[mask].all()

    values[[5, 29_000], 7] = np.nan
    np.save("gaps.npy", values)
    complete_rows = np.delete(values, [5, 29_000], axis=0)[:, [7, 2]].astype(float)
    scaled = load_features("gaps.npy --columns 7,2 --scale")[1]
    assert scaled.dtype == np.float32
    assert_allclose(
        scaled, (complete_rows - complete_rows.mean(axis=0)) / complete_rows.std(axis=0), atol=1e-6
    )
