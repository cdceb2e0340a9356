"""The notebooks run, and their results match the statements in their Markdown cells."""

import json
import re
import runpy
from pathlib import Path

import nbformat
import pytest

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[2]
RUN = runpy.run_path(str(ROOT / "notebooks" / "run.py"))

# Each value is appended to its notebook as the last code cell.
ASSERTION_CELLS = {
    "1-algorithms": """
names = list(make_models(2))
accurate = {key: {name for name in names if rand_scores[key, name] >= 0.9} for key in datasets}
assert accurate["round"] == set(names), accurate
assert accurate["bars"] == accurate["moons"] == accurate["rings"] == set(names[6:]), accurate
assert accurate["cluttered"] == {"DBSCAN"} and accurate["uneven"] == {"HDBSCAN"}, accurate
""",
    "2-choosing-k": """
assert result.k == 6 and result.reason.count("agrees") == 2, result
assert silhouettes[0] > silhouettes[1] and metrics.adjusted_rand_score(ring_labels, labels) == 1
assert tables["10 at random"].rand() > 0.8 and tables["500 at random"].v_measure() > 0.25
assert abs(table.adjusted_rand()) < 0.01 and abs(table.adjusted_mutual_info()) < 0.01
""",
    "3-quantization": """
assert fitted.snr > compute_snr(audio, uniform) + 2
for name in "image", "sound":
    assert max(scores[name, 1]) < scores[name] < scores[name, 6][0], scores
    assert all(np.argmax(scores[name, n_components]) == 0 for n_components in (1, 3, 6)), scores
""",
    "4-text": """
assert rand_scores["cosine"] > 0.5 > rand_scores["euclidean"], rand_scores
dominant_clusters = metrics.contingency_matrix(subpackages, model.labels_).argmax(axis=1)
assert list(predicted_labels) == list(dominant_clusters[[4, 0, 3]])
assert metrics.silhouette_score(X, subpackages, metric="cosine") < 0.25
""",
    "5-million-points": """
assert len(X) == 10**6 and rand_scores["K-means"] < 0.9 < rand_scores["DBSCAN"], rand_scores
assert rand_scores["HDBSCAN"] > 0.9, rand_scores
assert models["DBSCAN"].labels_.max() == models["HDBSCAN"].labels_.max() == 30
assert list(models["DBSCAN"].predict(new_points) >= 0) == [True, True, False]
""",
}

for_each_notebook = pytest.mark.parametrize("path", RUN["NOTEBOOKS"], ids=lambda path: path.stem)


def get_outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def count_images(notebook):
    return sum(
        mime_type.startswith("image/")
        for output in get_outputs(notebook)
        for mime_type in output.get("data", {})
    )


def get_error_outputs(notebook):
    return [
        output
        for output in get_outputs(notebook)
        if output.output_type == "error" or output.get("name") == "stderr"
    ]


@for_each_notebook
def test_notebook_runs_and_results_match_text(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    stored_image_count = count_images(notebook)
    notebook.cells.append(nbformat.v4.new_code_cell(ASSERTION_CELLS[path.stem]))
    RUN["execute_notebook"](notebook, tmp_path)
    assert count_images(notebook) == stored_image_count > 0
    assert not get_error_outputs(notebook)


@for_each_notebook
def test_stored_notebook_is_executed_small_and_error_free(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1)), "run `python notebooks/run.py`"
    assert not get_error_outputs(notebook)
    texts = [
        output.get("text") or output.get("data", {}).get("text/plain")
        for output in get_outputs(notebook)
    ]
    assert not re.search(r"/\w+/\w+|:\\\\\w", json.dumps(texts)), "an output shows a path"
    assert path.stat().st_size < 400_000
