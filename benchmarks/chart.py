"""Generate the benchmark tables of the docs and docs/images/benchmark.png from results/."""

import hashlib
import json
import statistics
import sys
from pathlib import Path

if not __package__:  # run as a script, from a checkout that is not installed
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.harness.report import SPEEDUP_COLUMN
from benchmarks.harness.storage import RESULT_DIRECTORY, ROOT, load_tables, update_pages
from benchmarks.harness.tables import get_value

CHART_PATH = ROOT / "docs" / "images" / "benchmark.png"
DIGEST_KEY = "Data digest"
"""The PNG text chunk that identifies the plotted data, so that a test can detect a stale chart."""

_SERIES = {  # label: a results file, then the names of its tables
    "K-means, 20 steps": ["kmeans.json", "lloyd"],
    "K-means, default fit": ["kmeans.json", "fit"],
    "Mini-batch k-means": ["kmeans.json", "minibatch"],
    "Nearest centers, distances": ["distance.json", "predict", "distances"],
    "DBSCAN": ["density.json", "dbscan", "dbscan-wide", "dbscan-small"],
    "HDBSCAN": ["density.json", "hdbscan"],
    "Mean shift": ["density.json", "meanshift"],
    "Ward's linkage": ["hierarchy.json", "ward"],
    "Average, complete linkage": ["hierarchy.json", "linkage", "tied-linkage"],
    "Single linkage": ["hierarchy.json", "single"],
    "Birch": ["hierarchy.json", "birch"],
    "Spectral clustering": ["spectral.json", "spectral-graph", "spectral-rbf"],
    "Affinity propagation": ["affinity_propagation.json", "affinity"],
    "Silhouette": ["scores.json", "silhouette"],
    "Scores against true labels": ["scores.json", "labels"],
}
_BLACK = "#24292f"
_BLUE = "#2b6cb0"
_ORANGE = "#d9610b"


def load_speedups() -> dict[str, list[float]]:
    series: dict[str, list[float]] = {}
    for label, (file_name, *table_names) in _SERIES.items():
        tables = load_tables(RESULT_DIRECTORY / file_name)
        series[label] = []
        for name in table_names:
            index = [column["name"] for column in tables[name]["columns"]].index(SPEEDUP_COLUMN)
            series[label] += filter(None, (get_value(row[index]) for row in tables[name]["rows"]))
    return series


def compute_digest(series: dict[str, list[float]]) -> str:
    return hashlib.sha256(json.dumps(series).encode()).hexdigest()


def draw_chart(series: dict[str, list[float]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 5.4), dpi=150, layout="constrained")
    ax = figure.subplots()
    for y, speedups in enumerate(series.values()):
        colors = [_BLUE if speedup >= 1 else _ORANGE for speedup in speedups]
        median = statistics.median(speedups)
        ax.scatter(speedups, [y] * len(speedups), 26, colors, alpha=0.55, linewidths=0, zorder=2)
        ax.plot([median] * 2, [y - 0.3, y + 0.3], color=_BLACK, linewidth=2)
        label = f"{median:.{0 if median >= 10 else 1}f}x"
        ax.text(1.07, y, label, ha="right", va="center", transform=ax.get_yaxis_transform())
    ax.text(1.07, -1, "median", ha="right", va="center", transform=ax.get_yaxis_transform())
    ax.axvline(1, color=_BLACK, linewidth=0.8)
    ax.set(xscale="log", xlim=(0.1, 1000), ylim=(len(series) - 0.4, -0.6))
    ax.set_xticks([0.1, 1, 10, 100, 1000], ["0.1x", "as fast", "10x", "100x", "1,000x"])
    ax.set_yticks(range(len(series)), list(series))
    ax.set_xlabel("Speedup over the fastest baseline. Each dot is one dataset.")
    ax.set_title("gpucluster on two CPU cores", loc="left", fontweight="bold")
    ax.tick_params(which="both", length=0)
    ax.grid(color="#e6e8eb")
    ax.set_axisbelow(True)
    ax.spines[:].set_visible(False)
    figure.savefig(CHART_PATH, metadata={"Software": None, DIGEST_KEY: compute_digest(series)})


def main() -> None:
    update_pages()
    draw_chart(load_speedups())


if __name__ == "__main__":
    main()
