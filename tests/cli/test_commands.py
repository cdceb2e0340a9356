"""End-to-end tests of the commands: their reports and output files."""

import gzip
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib import rc_context
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics
from sklearn.preprocessing import scale

import gpucluster
from gpucluster.cli.algorithms import ALGORITHMS
from gpucluster.cli.commands import fit, selftest
from gpucluster.cli.output.plot import draw_fit
from gpucluster.data import blocks
from gpucluster.persistence import load_with_extras
from gpucluster.selection import scoring
from tests.support.cli import (
    GROUPS,
    HEADER,
    ROWS,
    X,
    format_csv,
    load_features,
    read_csv_rows,
    replace_cell,
    run_command,
    run_expecting_error,
    run_expecting_success,
    run_json_report,
    write_text,
)

pytestmark = pytest.mark.usefixtures("working_directory")
cpu_only = pytest.mark.cpu_only

FLAGS_BY_ALGORITHM = {
    "kmeans": "-k 3",
    "minibatch-kmeans": "--n-clusters 3",
    "dbscan": "--eps 0.5 --min-samples 3",
    "hdbscan": "--min-cluster-size 6",
    "mean-shift": "--bandwidth 1 --no-cluster-all",
    "agglomerative": "--distance-threshold 2",
    "birch": "-k none --threshold 0.4",
    "spectral": "-k 3 --gamma 2",
    "affinity-propagation": "--damping 0.7",
}
FIT = "fit kmeans shop.csv -k 3"


def read_labels(name):
    return [row[-1] for row in read_csv_rows(name)[1:]]


def assert_labels_match_groups(labels):
    assert metrics.adjusted_rand_score(GROUPS, labels) == 1


def get_centers(report):
    return np.array([list(cluster["centre"].values()) for cluster in report["clusters"]])


@cpu_only
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_algorithm_recovers_groups_and_predict_matches_fit(algorithm):
    report = run_json_report(
        f"fit {algorithm} shop.csv {FLAGS_BY_ALGORITHM[algorithm]} --scale -o a.npy --save m"
    )
    assert_labels_match_groups(labels := np.load("a.npy"))
    assert [cluster["size"] for cluster in report["clusters"]] == [10, 10, 10]
    means = np.array([X[labels == i].mean(axis=0) for i in range(3)])
    assert (abs(get_centers(report) - means) < [0.4, 30]).all()
    if algorithm in ("agglomerative", "spectral"):
        assert "cannot label new rows" in report["notes"][0]
        assert "cannot label new rows" in run_expecting_error("predict m shop.csv")
    else:
        run_expecting_success("predict m shop.csv -o b.npy")
        assert_array_equal(np.load("b.npy"), labels)


@cpu_only
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_flag_has_help(algorithm):
    text = (
        run_expecting_success(f"fit {algorithm} --help")
        .partition(f"\n{algorithm}:\n")[2]
        .split("\n\n")[0]
    )
    entries = [" ".join(entry.split()) for entry in re.split(r"^  (?=-)", text, flags=re.M)[1:]]
    assert len(entries) > 1
    for entry in entries:
        assert re.search(r"[a-z]+ [a-z]+.*\. \(default: \S+\)$", entry)
    assert not re.search("n-jobs|verbose|leaf-size|callable|precomputed|As in", text)


def test_fit_matches_python_api_and_sklearn_scores(device):
    report = run_json_report(f"{FIT} --scale --seed 5 -o out.npy")
    labels = gpucluster.KMeans(3, n_init=10, random_state=5).fit(scale(X)).labels_
    assert_array_equal(np.load("out.npy"), labels)
    assert_allclose(get_centers(report), [X[labels == i].mean(axis=0) for i in range(3)])
    for name in "silhouette", "calinski_harabasz", "davies_bouldin":
        expected = getattr(metrics, f"{name}_score")(scale(X), labels)
        assert report["scores"][name] == pytest.approx(expected)
    assert report["device"].startswith("cpu" if device == "cpu" else "cuda")
    assert report["notes"] == []


@cpu_only
def test_text_report():
    write_text("t.csv", format_csv([*replace_cell(4, "size", ""), [""] * 6]))
    text = run_expecting_success("fit kmeans t.csv -k 3")
    assert "29 of 31; without a label: 1 with a missing value, 1 empty" in text
    assert "missing:  size (1)\ncolumns:  size, price\nleft out: id (row numbers)" in text
    assert re.search(r"\ncluster +size +share +size +price\n0 +\d+ +\d+\.\d% ", text)
    assert '"price" has 99.9% of the variance' in text
    assert (
        text.split("time:")[0] == run_expecting_success("fit kmeans t.csv -k 3").split("time:")[0]
    )


@cpu_only
def test_noise_is_counted_and_excluded_from_scores():
    write_text("t.csv", format_csv([["a", "b"], *X, [0, 9000], [50, 5000]]))
    report = run_json_report("fit dbscan t.csv --eps 100 --metric manhattan -o out.csv")
    labels = read_labels("out.csv")
    assert (report["noise"], report["noise_share"], labels[30:]) == (2, 2 / 32, ["-1", "-1"])
    expected = metrics.silhouette_score(X, labels[:30], metric="manhattan")
    assert report["scores"]["silhouette"] == pytest.approx(expected)
    assert (
        run_json_report("score out.csv --labels cluster --metric manhattan")["scores"]
        == report["scores"]
    )
    noise_report = run_json_report("fit dbscan t.csv --eps 1e-9 --plot all-noise.png")
    assert (noise_report["clusters"], noise_report["scores"], noise_report["noise_share"]) == (
        [],
        None,
        1,
    )
    assert "scores:   none" in run_expecting_success("fit kmeans t.csv -k 1")


@cpu_only
def test_slow_silhouettes_are_sampled(monkeypatch):
    monkeypatch.setattr(scoring, "estimate_pairs_per_second", lambda X, measure: 0)
    np.save("t.npy", np.random.default_rng(0).normal(size=(2500, 2)))
    text = run_expecting_success("fit kmeans t.npy -k 2")
    assert "+/-" in text and "scores 1,000 random rows against all 2,500" in text


@cpu_only
@pytest.mark.parametrize(
    "flags", ["dbscan --min-samples 1 --eps {}", "agglomerative --distance-threshold {}"]
)
def test_geographic_distances_are_in_meters(flags):
    # At 60 degrees, 0.002 degrees of longitude are 111.2 m, also across the date line.
    write_text("t.csv", "lon,lat\n179.999,60\n-179.999,60\n10,-5\n")
    fit = f"fit {flags} t.csv --lat lat --lon lon"
    assert len(run_json_report(fit.format(111))["clusters"]) == 3
    report = run_json_report(fit.format(112) + " --plot map.png")
    by_size = {cluster["size"]: cluster["centre"] for cluster in report["clusters"]}
    assert (by_size[2]["lat"], abs(by_size[2]["lon"])) == pytest.approx((60, 180))
    assert by_size[1] == pytest.approx({"lat": -5, "lon": 10})
    assert "degrees of latitude, but line 2" in run_expecting_error(
        f"{fit.format(5)} --lat lon --lon lat"
    )


@cpu_only
def test_csv_output_preserves_cells_verbatim():
    header = ["", "x", "x", "note", "cluster"]
    note = '12345678901234567890 "a";b\nc\r\nd'
    rows = [[f"00{i}", f"{x:.3f}", f"+{y}", note, ""] for i, (x, y) in enumerate(X)]
    rows[3][1] = "NA"
    rows[7] = [""] * 5
    write_text(
        "t.csv",
        "\ufeff"
        + format_csv([header, *rows], ";").replace(";\n", ";\r\n").replace("er\n", "er\r\n"),
    )
    assert "the new one is cluster_2" in run_expecting_success(
        "fit kmeans t.csv -k 3 --scale -o out.csv"
    )
    written = read_csv_rows("out.csv", ";")
    assert [row[:-1] for row in written] == [header, *rows]
    assert [i for i, row in enumerate(written[1:]) if not row[-1]] == [3, 7]
    assert Path("out.csv").read_bytes().startswith("\ufeff;x;x;note;cluster;cluster_2\r\n".encode())
    assert "-3" in run_expecting_success("fit kmeans t.csv -k 3 --scale -o out.npy")
    assert np.load("out.npy").tolist() == [int(row[-1] or -3) for row in written[1:]]


@cpu_only
def test_other_output_formats():
    write_text("shop.csv", format_csv(replace_cell(2, "size", "NA")).replace("blue", "=A1+1"))
    for name in "out.csv", "out.tsv.gz", "it's.parquet":
        run_expecting_success(f'{FIT} -o "{name}"')
    assert gzip.decompress(Path("out.tsv.gz").read_bytes()).decode() == format_csv(
        read_csv_rows("out.csv"), "\t"
    )
    frame = pl.read_parquet("it's.parquet")
    assert frame.row(2) == ("0003", *ROWS[2][1:3], None, X[2, 1], "=A1+1", None)
    run_expecting_success('fit kmeans "it\'s.parquet" -k 3 -o again.csv')
    assert read_labels("again.csv") == read_labels("out.csv")
    assert (read_csv_rows("out.csv")[3][5], read_csv_rows("again.csv")[3][5]) == ("=A1+1", "'=A1+1")


@cpu_only
@pytest.mark.parametrize("name", ["text.npz", "bytes.npz", "bytes.parquet"])
def test_formulas_are_escaped_in_csv_output(name):
    notes = np.array(["=A1+1", "-5", "Zoë"], "U")[GROUPS]
    cells = np.char.encode(notes) if name.startswith("bytes") else notes
    if name.endswith("npz"):
        np.savez(name, X=X, **{"=B2": cells})
    else:
        pl.DataFrame({"0": X[:, 0], "1": X[:, 1], "=B2": cells.tolist()}).write_parquet(name)
    run_expecting_success(f"fit kmeans {name} -k 3 -o out.csv")
    header, *rows = read_csv_rows("out.csv")
    assert [row[2] for row in (header, *rows[:2])] == ["'=B2", "'=A1+1", "-5"]
    assert rows[2][2] == ("Zoë" if name.endswith("npz") else r"Zo\xC3\xAB")
    assert float(rows[0][0]) == X[0, 0] < 0


@cpu_only
def test_npz_input_is_written_as_csv(monkeypatch):
    monkeypatch.setattr(blocks, "MAX_BLOCK_ELEMENTS", 30)
    np.savez("t.npz", X=X, kind=np.array(list("abc"))[GROUPS])
    run_expecting_success("fit kmeans t.npz -k 3 --scale -o out.csv")
    header, *rows = read_csv_rows("out.csv")
    assert header == ["0", "1", "kind", "cluster"]
    assert_array_equal(np.array(rows)[:, :2].astype(float), X)
    report = run_json_report("score out.csv --labels cluster --truth kind")
    assert report["agreement"]["scores"]["adjusted_rand"] == 1


@cpu_only
def test_markup_and_control_characters_in_names_are_not_interpreted():
    names = ["$a_{$ [red]", "\x1b[31mb\x07 as long a name as surveys have"]
    write_text("t.csv", format_csv([names, *X]))
    with rc_context({"svg.fonttype": "none"}):
        text = run_expecting_success("fit kmeans t.csv -k 2 --plot p.svg") + run_expecting_error(
            "fit kmeans t.csv --columns z"
        )
    escaped = [names[0], r"\x1b[31mb\x07 as long a name as surveys have"]
    assert "\x1b" not in text and all(name in text for name in escaped)
    assert set(escaped) <= set(ElementTree.parse("p.svg").getroot().itertext())
    assert run_json_report("fit kmeans t.csv -k 2")["columns"] == names


@cpu_only
@pytest.mark.parametrize(
    "command, message",
    [
        (f"{FIT} -o ./shop.csv", "would overwrite the input"),
        (f"{FIT} -o link.csv", "would overwrite the input"),
        (f"{FIT} --save shop.csv", "would overwrite the input"),
        (f"{FIT} -o a.npy --save a.npy", "would overwrite the file of -o"),
        ("predict m.npy shop.csv -o m.npy", "would overwrite the model"),
        (f"{FIT} --save other.csv", "--save writes a model"),
        (f"{FIT} -o out.xlsx", "must end in one of .csv"),
        (f"{FIT} --plot nowhere/p.png", "does not exist"),
        (f"{FIT} --device gpu", "device must be"),
        (f"{FIT} --lat size", "--lat and --lon must be given together"),
        (f"{FIT} --sheet 1", "--sheet is for .xlsx"),
        (f"{FIT} --eps 1", "unrecognized arguments: --eps"),
        ("fit kmeans shop.csv -k 0", "-k/--n-clusters: must be an int in the range [1, inf)"),
        ("fit dbscan shop.csv --metric haversine", "use --lat and --lon"),
        ("fit dbscan shop.csv --lat size --lon price", "give --eps in meters"),
        ("fit agglomerative shop.csv -k 2 --distance-threshold 1", "either -k or"),
        ("fit k-means shop.csv", "invalid choice"),
    ],
)
def test_invalid_arguments_fail_before_input_is_read(command, message, monkeypatch):
    os.link("shop.csv", "link.csv")
    if "--sheet" not in command:
        monkeypatch.setattr(fit, "open_table", pytest.fail)
    assert message in run_expecting_error(command)
    assert sorted(os.listdir()) == ["link.csv", "shop.csv"]
    assert read_csv_rows("shop.csv") == [HEADER, *ROWS]


@cpu_only
@pytest.mark.parametrize(
    "error, status", [(OSError("The disk is full."), 1), (KeyboardInterrupt, 130)]
)
def test_failure_during_output_leaves_files_unchanged(error, status, monkeypatch):
    def raise_error(*arguments, **settings):
        raise error

    write_text("out.csv", "earlier")
    monkeypatch.setattr(fit, "draw_fit", raise_error)
    assert run_command(f"{FIT} -o out.csv --save m --plot p.png")[:2] == (status, "")
    assert sorted(os.listdir()) == ["out.csv", "shop.csv"]
    assert read_csv_rows("out.csv") == [["earlier"]]


@cpu_only
def test_predict_applies_saved_columns_scaling_and_sentinels():
    run_expecting_success(f"{FIT} --scale --categorical color --missing 999 --save m -o out.csv")
    write_text("new.csv", "PRICE;color;size\n1500,5;RED;-8\n3000;pink;0\n1500;blue;999\n")
    report = run_json_report("predict m new.csv -o new.npy")
    assert np.load("new.npy").tolist() == [*map(int, read_labels("out.csv")[:2]), -3]
    assert 'not seen "pink"' in report["notes"][0]
    write_text("new.csv", "price,color\n1,red\n")
    assert 'the model needs the column "size"' in run_expecting_error("predict m new.csv")
    assert "shop.csv" in run_expecting_error("predict shop.csv new.csv")


@cpu_only
def test_predict_accepts_models_saved_from_python():
    frame = pd.DataFrame({"price": X[:, 1], "size": X[:, 0]})
    np.save("t.npy", X)
    for data, arguments in [
        (X, "shop.csv"),
        (X, "t.npy"),
        (frame, "shop.csv"),
        (frame.to_numpy(), "shop.csv --columns price,size"),
    ]:
        gpucluster.save(model := gpucluster.KMeans(4, random_state=0).fit(data), "m")
        run_expecting_success(f"predict m {arguments} -o out.npy")
        assert_array_equal(np.load("out.npy"), model.labels_)
    assert "the model takes 2 columns" in run_expecting_error("predict m shop.csv --columns size")


def test_predict_accepts_version_1_model():
    """From `gpucluster fit kmeans shop.csv -k 3 --scale --categorical colour --missing 999`."""
    model = Path(__file__).parents[1] / "fixtures" / "command-line-1.gpucluster"
    write_text("new.csv", "size,price,colour\n-8,1500,red\n0,3000,green\n8,1500,blue\n999,0,red\n")
    run_expecting_success(f"predict '{model}' new.csv -o out.csv")
    assert read_labels("out.csv") == ["1", "0", "2", ""]


@cpu_only
@pytest.mark.parametrize(
    "corruption",
    [
        {"numeric": ["size"]},
        {"numeric": "ab"},
        {"spreads": [1, 0]},
        {"means": None},
        {"categories": []},
        {"places": "radians"},
        {"missing": [1]},
        {"number_formats": [["", ""]]},
        {"number_formats": [["'", ""], ["", ""]]},
        {"later": 1},
    ],
)
def test_corrupt_preprocessor_raises(corruption):
    run_expecting_success(f"{FIT} --scale --save m")
    model, extras = load_with_extras("m")
    gpucluster.save(model, "m", extras={"command_line": extras["command_line"] | corruption})
    assert "m is corrupt" in run_expecting_error("predict m shop.csv")


def test_score_against_ground_truth_matches_sklearn():
    labels = np.array(["one", "two", "two"])[GROUPS]
    rows = [[*x, label, group] for x, label, group in zip(X, labels, GROUPS, strict=True)]
    write_text("t.csv", format_csv([["a", "b", "found", "class"], *rows, [1, 2, "", 0]]))
    report = run_json_report("score t.csv --labels found --truth class")
    assert (report["columns"], report["missing"]) == (["a", "b"], {"found": 1})
    assert [(cluster["label"], cluster["size"]) for cluster in report["clusters"]] == [
        ("one", 10),
        ("two", 20),
    ]
    assert report["scores"]["silhouette"] == pytest.approx(metrics.silhouette_score(X, labels))
    for name, value in report["agreement"]["scores"].items():
        assert value == pytest.approx(getattr(metrics, f"{name}_score")(GROUPS, labels))
    command = "score t.csv --labels found --truth class --exclude a,b"
    assert run_json_report(command)["agreement"] == report["agreement"]
    assert "adjusted rand" in run_expecting_success(command)


@cpu_only
def test_plot_limits_exclude_outliers():
    np.save("t.npy", np.vstack([np.tile(X, (10, 1)), [[1e6, 0]]]))
    figure = Figure()
    features, rows = load_features("t.npy")
    draw_fit(figure, features, rows, np.zeros(len(rows), int), "t")
    (ax,) = figure.axes
    assert ax.get_title() == "t (1 outlier not shown)"
    assert -12 < ax.get_xlim()[0] < X[:, 0].min() < X[:, 0].max() < ax.get_xlim()[1] < 12


@cpu_only
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_sigterm_removes_temporary_files(monkeypatch):
    Path("temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", "temporary")
    monkeypatch.setattr(fit, "fit_preprocessor", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert run_command(FIT) == (130, "", "gpucluster: interrupted\n")
    assert not os.listdir("temporary")


@cpu_only
def test_choose_k():
    report = run_json_report(
        "choose-k shop.csv --scale --min-k 1 --max-k 5 -o out.csv --plot k.png --save m"
    )
    assert (report["k"], [row["k"] for row in report["table"]]) == (3, [1, 2, 3, 4, 5])
    assert report["table"][0]["silhouette"] is None
    assert_labels_match_groups(read_labels("out.csv"))
    assert Path("k.png").read_bytes().startswith(b"\x89PNG")
    assert gpucluster.load("m").n_clusters == 3
    assert "k=3 has the highest" in run_expecting_success(
        "choose-k shop.csv --scale --algorithm agglomerative"
    )
    run_json_report(
        "choose-k shop.csv --scale --algorithm agglomerative --metric manhattan --save m"
    )
    assert (gpucluster.load("m").linkage, gpucluster.load("m").n_clusters) == ("average", 3)
    assert "too few" in run_expecting_error("choose-k shop.csv --max-k 30")


@cpu_only
def test_progress_bar_is_shown_on_a_tty(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert gpucluster.cli.main(FIT.split()) == 0
    assert "100%" in capsys.readouterr().err


@cpu_only
def test_selftest_receives_its_flags(monkeypatch):
    monkeypatch.setattr(
        selftest, "run_command", lambda options: print(options.device, options.json)
    )
    assert run_expecting_success("selftest --device cuda:1 --json") == "cuda:1 True\n"


def run_in_subprocess(program):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", f"import sys\nfrom gpucluster.cli import main\n{program}"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@cpu_only
def test_help_does_not_import_slow_modules():
    process = run_in_subprocess(
        "import atexit\n"
        "atexit.register(lambda: print({'numpy', 'sklearn', 'duckdb'} & sys.modules.keys()))\n"
        "main(['--help'])"
    )
    assert "choose-k" in process.stdout and process.stdout.endswith("set()\n")


@cpu_only
def test_tables_need_no_data_frame_library():
    np.savez("t.npz", X=X, kind=np.array(list("abc"))[GROUPS])
    process = run_in_subprocess(
        "sys.modules.update(pandas=None, polars=None, pyarrow=None)\n"
        "sys.exit(main('fit kmeans t.npz -k 3 -o t.parquet'.split())"
        " or main('fit kmeans t.parquet -k 3 --scale -o t.csv'.split()))"
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert_labels_match_groups(read_labels("t.csv"))
