"""Time the command line beside plain pandas and scikit-learn scripts. See docs/command-line.md."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
from sklearn.metrics import adjusted_rand_score

HELP_SECONDS = 0.3
"""The target for `gpucluster --help`."""

N_CLUSTERS = 5

_BASELINE_PREAMBLE = """
import pickle, pandas
from sklearn.cluster import KMeans
from sklearn import metrics
frame = pandas.read_csv(FILE)
X = frame.filter(like="x").to_numpy()
def scores(labels):
    # A twentieth of the pairs that the command's silhouette measures in a million rows.
    silhouette = metrics.silhouette_score(X, labels, sample_size=min(len(X), 10_000))
    others = metrics.calinski_harabasz_score, metrics.davies_bouldin_score
    return silhouette, *(score(X, labels) for score in others)
"""
JOBS = {
    "fit": (
        f"fit kmeans FILE -k {N_CLUSTERS} -o ours.csv --save model",
        f"model = KMeans({N_CLUSTERS}, random_state=0).fit(X)\n"
        "print(scores(model.labels_))\n"
        "frame.assign(cluster=model.labels_).to_csv('peer.csv', index=False)\n"
        "pickle.dump(model, open('peer', 'wb'))",
    ),
    "predict": (
        "predict model FILE -o ours.csv",
        "labels = pickle.load(open('peer', 'rb')).predict(X)\n"
        "frame.assign(cluster=labels).to_csv('peer.csv', index=False)",
    ),
    "score": (
        "score FILE --labels group",
        "print(scores(frame['group'].astype('category').cat.codes))",
    ),
    "choose-k": (
        "choose-k FILE --min-k 4 --max-k 5",
        "print([scores(KMeans(k, random_state=0).fit_predict(X)) for k in (4, 5)])",
    ),
}


def make_table(path: Path, n_samples: int) -> None:
    """Write a CSV file with an ID, a text column and eight numeric columns."""
    rng = np.random.default_rng(0)
    groups = rng.integers(N_CLUSTERS, size=n_samples)
    X = rng.normal(0, 40, (N_CLUSTERS, 8))[groups] + rng.normal(size=(n_samples, 8))
    frame = pd.DataFrame(X.round(4), columns=[f"x{j}" for j in range(8)])
    frame.insert(0, "group", np.array(list("abcde"))[groups])
    duckdb.from_df(frame.reset_index(names="id")).write_csv(str(path))


def time_process(arguments: Sequence[str], directory: Path, repeats: int) -> float:
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GPUCLUSTER_DEVICE": "cpu",
    }
    times = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        command = [sys.executable, *arguments]
        subprocess.run(
            command, cwd=directory, env=environment, check=True, stdout=subprocess.DEVNULL
        )
        times.append(time.perf_counter() - start_time)
    return min(times)


def time_commands(
    file: Path, names: Sequence[str], repeats: int
) -> Iterator[tuple[str, float, float]]:
    """Time whole processes, including imports. `predict` must come after `fit`."""
    for name in names:
        command, script = JOBS[name]
        gpucluster_run = ["-m", "gpucluster", *command.replace("FILE", file.name).split()]
        baseline_run = ["-c", _BASELINE_PREAMBLE.replace("FILE", repr(file.name)) + script]
        times = [
            time_process(item, file.parent, repeats) for item in (gpucluster_run, baseline_run)
        ]
        if "ours.csv" in command:
            outputs = [
                pd.read_csv(file.with_name(f), usecols=["cluster"])
                for f in ("ours.csv", "peer.csv")
            ]
            if adjusted_rand_score(*(item["cluster"] for item in outputs)) < 0.99:
                raise SystemExit(f"{name}: gpucluster's labels differ from the baseline's.")
        yield name, times[0], times[1]


def time_round_trip(file: Path) -> tuple[float, float]:
    """Time reading a matrix and writing labels: with the CLI's code, and with DuckDB alone."""
    from gpucluster.cli.parser import parse_arguments
    from gpucluster.cli.preprocessing.features import fit_preprocessor
    from gpucluster.cli.tables.readers import open_table

    options = parse_arguments(["fit", "kmeans", str(file)])
    output_path = file.with_name("out.csv")

    def run_gpucluster() -> None:
        with open_table(options) as table:
            X = fit_preprocessor(table, options, None).get_matrix()
            table.write_with_labels(output_path, ".csv", np.zeros(len(X), np.int32))

    def run_duckdb() -> None:
        with duckdb.connect() as database:
            database.read_csv(str(file), all_varchar=True).create("cells")
            columns = database.sql("SELECT COLUMNS('^x')::DOUBLE FROM cells").fetchnumpy()
            X = np.column_stack(list(columns.values()))
            database.register("labels", {"cluster": np.zeros(len(X), np.int32)})
            database.sql("FROM cells POSITIONAL JOIN labels").write_csv(str(output_path))

    times = np.empty((3, 2))
    for trial in times:
        for i, job in enumerate((run_gpucluster, run_duckdb)):
            start_time = time.perf_counter()
            job()
            trial[i] = time.perf_counter() - start_time
    return tuple(times.min(axis=0))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 1_000_000])
    parser.add_argument("--commands", nargs="*", choices=JOBS, default=list(JOBS))
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as name:
        file = Path(name, "table.csv")
        seconds = time_process(["-m", "gpucluster", "--help"], file.parent, 5)
        print(f"--help: {seconds:.3f} s (target: {HELP_SECONDS} s)\n")
        print("| Job | Rows | gpucluster | Baseline | Ratio |\n|---|---|---|---|---|")
        for n_samples in options.rows:
            make_table(file, n_samples)
            rows = [("read and write, beside DuckDB alone", *time_round_trip(file))]
            rows += time_commands(file, options.commands, 2 if n_samples < 100_000 else 1)
            for job, seconds, baseline_seconds in rows:
                times = f"{seconds:.2f} s | {baseline_seconds:.2f} s"
                speedup = baseline_seconds / seconds
                print(f"| {job} | {n_samples:,} | {times} | {speedup:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
