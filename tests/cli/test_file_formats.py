"""The input formats besides plain CSV, and the columns that pass through to the output."""

import datetime
import gzip
import io
import json
import sys
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from numpy.testing import assert_array_equal

from tests.support.cli import (
    GROUPS,
    X,
    format_csv,
    load_features,
    read_csv_rows,
    run_expecting_error,
    run_expecting_success,
    run_json_report,
    write_text,
)

pytestmark = [pytest.mark.cpu_only, pytest.mark.usefixtures("working_directory")]

FRAME = pd.DataFrame(X, columns=["a", "b"])
NAMED_ROWS = [[f"New York {index}", *row] for index, row in enumerate(X)]
JSON_LINES = FRAME.to_json(orient="records", lines=True)


def format_savetxt(**settings):
    text = io.StringIO()
    np.savetxt(text, X, **settings)
    return text.getvalue()


TEXT_LAYOUTS = {
    "aligned blanks": FRAME.to_string(index=False),
    "aligned with row names": FRAME.to_string(),
    "quoted names between blanks": format_csv([["town", "a", "b"], *NAMED_ROWS], " "),
    "runs of tabs": format_csv([["town", "a", "b"], *NAMED_ROWS], "\t").replace("7\t", "7\t\t"),
    "blanks and tabs": "a\tb\n" + format_csv(X, "\t").replace("5\t", "5  ").replace("\t1", " \t1"),
    "row names without a field": format_csv([["a", "b"], *NAMED_ROWS]),
    "row numbers without a field": "a\tb\n"
    + format_csv([[3 * index, *row] for index, row in enumerate(X)], "\t"),
    "savetxt": format_savetxt(header="a b"),
    "savetxt with commas in the header only": format_savetxt(header="a, b"),
    "double tabs below single ones": "a\tb\n" + format_csv(X, "\t").replace("\t", "\t\t"),
    "blanks, then a tab": "a b\tname\n" + format_csv(X, " ").replace("\n", '\t"New York"\n'),
    "title above blanks": "Results of run 7\n" + FRAME.to_string(index=False),
    "savetxt with commas": format_savetxt(header="a,b", delimiter=","),
    "savetxt with tabs": format_savetxt(header="a\tb", delimiter="\t", comments="#"),
    "savetxt with comments": format_savetxt(header="Run 7, day 2\na  b", footer="3 of 3"),
    "comments above the header": "# Source, date, license\n#\n" + format_csv([["a", "b"], *X]),
    "a column named #": format_csv([["#", "a", "b"], *([i, *row] for i, row in enumerate(X))]),
}


@pytest.mark.parametrize("layout", TEXT_LAYOUTS)
def test_text_layouts_give_the_same_named_matrix(layout):
    write_text("t.txt", TEXT_LAYOUTS[layout])
    features, matrix = load_features("t.txt")
    assert features.preprocessor.names == ["a", "b"]
    assert_array_equal(matrix, X)


def test_free_text_comment_is_not_a_header():
    write_text("t.txt", format_savetxt(header="Measured on day 2"))
    features, matrix = load_features("t.txt")
    assert features.preprocessor.names == ["0", "1"]
    assert_array_equal(matrix, X)


@pytest.mark.parametrize("delimiter", [" ", "\t"])
def test_empty_field_between_single_delimiters_is_a_missing_value(delimiter):
    write_text("t.txt", "a,b,c\n1.5,,3\n4.5,5,6\n,8,9\n2.5,1,\n7,7,7\n".replace(",", delimiter))
    assert load_features("t.txt")[0].missing_counts == {"a": 1, "b": 1, "c": 1}


def test_short_row_between_runs_of_blanks_raises():
    write_text("t.txt", "   a    b    c\n 1.5  2.5  3.5\n 1.5       3.5\n 4.5  5.5  6.5\n")
    assert "line 3 of t.txt has 2 fields where 3" in run_expecting_error("fit kmeans t.txt -k 1")


@pytest.mark.parametrize(
    "head",
    [
        "Source,Census\n\nUpdated,2021-03-04\n\nTown,2019,2020\n",
        "Source,Census,\nUpdated,2021-03-04,\n,,\nTown,2019,2020\n",
        "Census\n2019,2020\n",
    ],
)
def test_header_of_years_below_metadata(head):
    write_text("t.csv", head + format_csv(NAMED_ROWS))
    features, matrix = load_features("t.csv")
    assert features.preprocessor.names == ["2019", "2020"]
    assert_array_equal(matrix, X)


@pytest.mark.parametrize("name", ["t.csv", "t.parquet", "t.jsonl"])
def test_booleans_are_zero_and_one(name):
    frame = pd.get_dummies(GROUPS, prefix="group").astype("boolean")
    frame.iloc[4, 1] = None
    frame.to_csv("t.csv", index=False)
    frame.to_parquet("t.parquet")
    frame.to_json("t.jsonl", orient="records", lines=True)
    assert_array_equal(load_features(name)[1], np.delete(np.eye(3)[GROUPS], 4, axis=0))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_byte_order_mark_selects_the_encoding(encoding):
    Path("t.csv").write_text("\ufeff" + format_csv([["größe", "b"], *X], "\t"), encoding)
    Path("t.jsonl").write_text("\ufeff" + JSON_LINES, encoding)
    assert load_features("t.csv")[0].preprocessor.names == ["größe", "b"]
    assert_array_equal(load_features("t.jsonl")[1], X)


@pytest.mark.parametrize("content", ["csv", "gzip", "jsonl", "parquet"])
def test_standard_input(content, monkeypatch):
    text = FRAME.to_csv().encode()
    encoded = {
        "csv": text,
        "gzip": gzip.compress(text),
        "jsonl": JSON_LINES.encode(),
        "parquet": FRAME.to_parquet(),
    }
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(encoded[content])))
    features, matrix = load_features("-")
    assert features.table.source == "standard input"
    assert_array_equal(matrix, X)


def test_output_may_not_replace_redirected_input(monkeypatch):
    with open("shop.csv") as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert "would change the input" in run_expecting_error("fit kmeans - -o shop.csv")


def test_json_values_pass_through():
    extras = {"code": "250.10", "seen": "2024-01-01T10:00:00+02:00", "tags": ["x"], "big": "7"}
    records = [{"a": a, "b": b, **extras} for a, b in X.tolist()]
    records[3] |= {"late": "x", "big": 8}
    write_text("t.jsonl", "\n".join(map(json.dumps, records)))
    write_text("t.json", json.dumps(records))
    for name in "t.jsonl", "t.json":
        run_expecting_success(f"fit kmeans {name} -k 3 --columns a,b -o out.parquet")
        table = pq.read_table("out.parquet").drop_columns("cluster")
        assert table.to_pylist()[0] == records[0] | {"late": None}
    write_text("t.jsonl", JSON_LINES + "{oops\n")
    assert "cannot read t.jsonl as JSON" in run_expecting_error("fit kmeans t.jsonl")


@pytest.mark.parametrize(
    "list_type", [pa.list_(pa.float32()), pa.list_(pa.float16(), 2), pa.large_list(pa.int16())]
)
def test_list_of_numbers_is_an_embedding(list_type):
    expected = X.round().astype(list_type.value_type.to_pandas_dtype())
    table = pa.table(
        {
            "tokens": [[1] * (1 + index % 2) for index in range(31)],
            "vector": pa.array([None, *expected], list_type),
        }
    )
    pq.write_table(table, "t.parquet")
    features, matrix = load_features("t.parquet")
    assert_array_equal(matrix, expected)
    assert features.preprocessor.names == ["vector[0]", "vector[1]"]
    assert features.selection.excluded == {0: "lists of different lengths"}
    assert "different lengths" in run_expecting_error("fit kmeans t.parquet --columns tokens")


def test_model_of_an_embedding_checks_its_length():
    for name, rows in ("t", X), ("long", np.hstack([X, X])), ("short", X[:, :1]):
        pd.DataFrame({"vector": list(rows)}).to_parquet(f"{name}.parquet")
    run_expecting_success("fit kmeans t.parquet -k 3 --scale --save m -o fit.csv --plot p.png")
    assert run_json_report("predict m t.parquet -o new.csv")["left_out"] == {}
    assert read_csv_rows("new.csv") == read_csv_rows("fit.csv")
    assert "lists of 4 numbers" in run_expecting_error("predict m long.parquet")
    assert '"vector[1]"' in run_expecting_error("predict m short.parquet")


def test_directory_of_parquet_parts():
    for index in range(15):
        directory = Path(f"a=1/parts/shift=0{index // 12}")
        directory.mkdir(parents=True, exist_ok=True)
        FRAME[2 * index : 2 * index + 2].to_parquet(directory / f"part.{index}.parquet")
    for name in "_SUCCESS", ".part.0.parquet.crc", "._part.0.parquet":
        write_text(f"a=1/parts/{name}", "")
    assert run_json_report("fit kmeans a=1/parts -o out.parquet")["left_out"] == {
        "shift": "partition keys"
    }
    expected = FRAME.assign(shift=["00"] * 24 + ["01"] * 6)
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet").iloc[:, :-1], expected)
    assert "would change the input" in run_expecting_error(
        "fit kmeans a=1/parts -o a=1/parts/out.parquet"
    )
    write_text("a=1/parts/cut.parquet", "PAR1")
    assert "cannot read a=1/parts as Parquet" in run_expecting_error("fit kmeans a=1/parts")
    Path("empty").mkdir()
    assert "without .parquet files" in run_expecting_error("fit kmeans empty")


def test_parquet_columns_pass_through_unchanged():
    frame = FRAME.assign(
        wait=pd.to_timedelta(GROUPS, unit="h"),
        price=Decimal("250.10"),
        wide=Decimal("1" * 40 + ".10"),
        seen=pd.Timestamp("2024-01-01 10:00:00.000000001", tz="Europe/Berlin"),
        grade=pd.Categorical.from_codes(GROUPS, ["low", "mid", "high"], ordered=True),
        count=pd.array([None, *range(29)], "Int8"),
        nothing=None,
        A=np.float16(1.5),
    ).set_axis(pd.MultiIndex.from_arrays([GROUPS, GROUPS * 0.5], names=["key", None]))
    frame.iloc[3, 0] = np.nan
    frame.to_parquet("t.parquet")
    for name in "out.parquet", "out.csv":
        run_expecting_success(f"fit kmeans t.parquet -k 3 --columns a,b -o {name}")
    actual = pd.read_parquet("out.parquet")
    assert np.flatnonzero(actual.pop("cluster").isna()).tolist() == [3]
    pd.testing.assert_frame_equal(actual, frame, check_exact=True)
    expected = ["01:00:00", "250.10", "1" * 40 + ".10", "2024-01-01 10:00:00.000000001+0100"]
    assert read_csv_rows("out.csv")[2][2:6] == expected


def test_parquet_without_an_arrow_schema_passes_through_unchanged():
    columns = (
        "range * 1.5 AS a, INTERVAL 3 MONTH AS wait, uuid() AS u, [1, 2.5] AS v, {'x': 1} AS s"
    )
    duckdb.sql(f"SELECT {columns} FROM range(9)").write_parquet("t.parquet")
    assert run_json_report("fit kmeans t.parquet -k 2 -o out.parquet")["columns"] == [
        "a",
        "v[0]",
        "v[1]",
    ]
    actual = duckdb.sql("SELECT * EXCLUDE cluster FROM 'out.parquet'")
    assert actual.fetchall() == duckdb.sql("FROM 't.parquet'").fetchall()


def test_csv_columns_that_are_not_clustered_stay_text():
    cells = {"code": "250.10", "phone": "+4912345", "year": "2024", "amount": "1,5"}
    FRAME.assign(**cells).to_csv("t.csv", index=False)
    run_expecting_success("fit kmeans t.csv -k 3 --columns a,b -o out.parquet")
    table = pq.read_table("out.parquet").drop_columns("cluster")
    assert table.to_pylist()[0] == {"a": X[0, 0], "b": X[0, 1], **cells}


def write_workbook(edit_sheet):
    with xlsxwriter.Workbook("t.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        for index, row in enumerate([["a", "b"], *X]):
            sheet.write_row(index, 0, row)
        edit_sheet(sheet, lambda pattern: workbook.add_format({"num_format": pattern}))


def test_workbook_cells_pass_through():
    day = datetime.date(2024, 3, 1)

    def add_columns(sheet, make_format):
        sheet.write_row(0, 2, ["code", "count", "day", "flag"])
        sheet.write_row(1, 2, ["250.10", 7, day, True])
        sheet.write(1, 4, day, make_format("dd/mm/yy"))
        sheet.write_formula(2, 1, "=1/0", value="#DIV/0!")

    write_workbook(add_columns)
    for name in "out.parquet", "out.csv":
        assert run_json_report(f"fit kmeans t.xlsx -k 3 --columns a,b -o {name}")["missing"] == {
            "b": 1
        }
    assert read_csv_rows("out.csv")[2][1] == "#DIV/0!"
    assert run_json_report("fit kmeans out.csv -k 3 --columns a,b")["missing"] == {"b": 1}
    first_row = [*pq.read_table("out.parquet").to_pylist()[0].values()]
    assert first_row[:-1] == [*X[0], "250.10", 7, day, True]


@pytest.mark.parametrize("row_index, value", [(0, "note"), (5, "note"), (5, 7.5), (40, 7)])
def test_stray_cell_in_the_last_column_adds_one_column(row_index, value):
    write_workbook(lambda sheet, _: sheet.write(row_index, 16_383, value))
    features, matrix = load_features("t.xlsx")
    assert len(features.table.names) == 3
    assert_array_equal(matrix, X)


def test_oversized_used_range_raises():
    write_workbook(lambda sheet, _: sheet.write("XFD1048576", 1))
    assert "Delete any stray cell" in run_expecting_error("fit kmeans t.xlsx")


@pytest.mark.parametrize("days", [1e15, -1e15])
def test_out_of_range_duration_raises_without_a_panic_message(days, capfd):
    write_workbook(lambda sheet, make_format: sheet.write(4, 2, days, make_format("[h]:mm:ss")))
    assert 'row 5 of t.xlsx, sheet "Sheet1" has a date or duration' in run_expecting_error(
        "fit kmeans t.xlsx"
    )
    assert capfd.readouterr().err == ""
