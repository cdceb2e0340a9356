"""The JSON benchmark results, and the docs that are generated from them."""

import argparse
import re

import pytest
from PIL import Image

from benchmarks import chart
from benchmarks.harness import storage
from benchmarks.harness.model import Case, Implementation, Result, Suite
from benchmarks.harness.report import make_tables
from benchmarks.harness.runner import CaseResults
from benchmarks.harness.tables import make_column, render_table

pytestmark = pytest.mark.cpu_only

REGENERATE = "run `python benchmarks/chart.py`"


def make_table(milliseconds):
    return {"columns": [make_column("ms", "milliseconds")], "rows": [[milliseconds]]}


def test_docs_match_stored_results():
    for page in storage.list_pages():
        text = page.read_text("utf-8")
        assert storage.render_page(text) == text, f"{page.name} is stale: {REGENERATE}"


def test_every_result_table_in_benchmark_pages_is_generated():
    for page in (storage.ROOT / "docs" / "benchmarks").glob("*.md"):
        prose = re.sub(r"(?s)<!-- results: .*?<!-- end -->", "", page.read_text("utf-8"))
        assert not re.search(r"(?m)^\|.* (gpucluster ms|Ratio) ", prose), page.name


def test_chart_matches_stored_results():
    series = chart.load_speedups()
    assert all(len(speedups) >= 4 for speedups in series.values())
    with Image.open(chart.CHART_PATH) as image:
        assert image.info[chart.DIGEST_KEY] == chart.compute_digest(series), REGENERATE


def test_render_page_replaces_stale_table(tmp_path):
    storage.save_tables(tmp_path / "a.json", {}, {"b": make_table(1234.5678)})
    page = "Prose.\n<!-- results: a.json b -->\n{}\n<!-- end -->\nProse.\n"
    expected = page.format("\n| ms |\n|--:|\n| 1,235 |\n")
    assert storage.render_page(page.format("| 1 |"), tmp_path) == expected
    with pytest.raises(ValueError, match="no table 'c'"):
        storage.render_page(page.replace(" b ", " c "), tmp_path)


def test_save_tables_keeps_other_tables_with_their_environment(tmp_path):
    path = tmp_path / "results.json"
    storage.save_tables(path, {"commit": "old"}, {"a": make_table(1), "b": make_table(2)})
    storage.save_tables(path, {"commit": "new"}, {"b": make_table(3)})
    assert storage.load_runs(path) == [
        {"environment": {"commit": "old"}, "tables": {"a": make_table(1)}},
        {"environment": {"commit": "new"}, "tables": {"b": make_table(3)}},
    ]


@pytest.mark.parametrize("content", ["text", "[]", '{"other": 1}'])
def test_json_option_rejects_unrelated_file(tmp_path, content):
    path = tmp_path / "other.json"
    path.write_text(content)
    with pytest.raises(argparse.ArgumentTypeError, match="not a results file"):
        storage.parse_json_path(str(path))


def test_tables_show_targets_and_profiles():
    case = Case("uniform", 10, 2, 3, target_speedup=4, max_seconds=1, max_megabytes=1)
    implementations = [Implementation(name, None) for name in ("gpucluster", "other")]
    targets = {"max_cost_ratio": 1.005, "target_mean_speedup": 1.5, "max_growth": (2, 0.5)}
    suite = Suite("name", "Title", [case], implementations, None, **targets)
    results = [Result(0.5, 2_000_000, 1.0, kernel_profile="25%"), Result(1.0, None, 2.0)]
    tables = make_tables(suite, [CaseResults(case, results, 80)] * 2)
    assert render_table(tables["name"]).splitlines()[3:] == [
        f"| {case} | 500 (1,000) | 1,000 | **2.00** (4, missed) | 0.5000 (1.005) "
        "| **2.0** (1.0, missed) |",
        "",
        "Geometric mean of the ratios: 2.00 (1.5).",
        "",
        "Time grows by a factor of 1.0 (2), and memory by **1.0** (0.5, missed).",
    ]
    assert tables["name-profile"]["rows"][0] == [str(case), "25%"]
