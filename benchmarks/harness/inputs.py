"""Benchmark datasets: generated, sampled from scikit-learn's images, or read from files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from benchmarks.harness.model import Case, Inputs

Rng = np.random.Generator


def make_photo(rng: Rng, n_samples: int, n_features: int) -> np.ndarray:
    """Square image patches: RGB if `n_features` is three times a square, otherwise grayscale."""
    from sklearn.datasets import load_sample_images

    images = np.stack(load_sample_images().images)
    side = round((n_features / 3) ** 0.5)
    if 3 * side * side != n_features:
        side = round(n_features**0.5)
        images = images.mean(axis=3, keepdims=True, dtype=np.float32)
    patches = np.lib.stride_tricks.sliding_window_view(images, (side, side), axis=(1, 2))
    count = np.prod(patches.shape[:3])
    indices = np.sort(rng.choice(count, n_samples, replace=n_samples > count))
    return (
        patches[np.unravel_index(indices, patches.shape[:3])].reshape(n_samples, n_features) / 255
    )


def make_uniform(rng: Rng, n_samples: int, n_features: int) -> np.ndarray:
    return rng.random((n_samples, n_features))


def make_blobs(rng: Rng, n_samples: int, n_features: int) -> np.ndarray:
    """A hundred Gaussians, which overlap in few dimensions and lie apart in many."""
    return rng.uniform(-4, 4, (100, n_features))[
        rng.integers(0, 100, n_samples)
    ] + rng.standard_normal((n_samples, n_features))


def make_skewed(rng: Rng, n_samples: int, n_features: int) -> np.ndarray:
    """Log-normal columns with unequal scales."""
    return rng.lognormal(0, 1, (n_samples, n_features)) * rng.lognormal(0, 1, n_features)


def make_duplicates(rng: Rng, n_samples: int, n_features: int) -> np.ndarray:
    """Rows of small integers, with a heavily skewed number of duplicates."""
    distinct = rng.integers(0, 16, (max(64, n_samples // 20), n_features))
    return distinct[(len(distinct) * rng.random(n_samples) ** 4).astype(int)]


def make_chain(rng: Rng, n_samples: int, n_features: int) -> np.ndarray:
    """Collinear points with increasing gaps, which have one reciprocal nearest-neighbor pair."""
    return np.square(np.arange(n_samples))[:, None] * rng.random(n_features)


def make_topics(rng: Rng, n_samples: int, n_features: int) -> Any:
    """Tf-idf of documents of 120 Zipf-distributed words, half of them from one of 40 topics."""
    from sklearn.feature_extraction.text import TfidfTransformer

    words = (n_features ** rng.random((n_samples, 120))).astype(int) - 1
    words[:, ::2] = (
        words[:, ::2] + rng.integers(0, n_features, 40)[rng.integers(0, 40, (n_samples, 1))]
    ) % n_features
    coordinates = np.repeat(np.arange(n_samples), 120), words.ravel()
    return TfidfTransformer().fit_transform(
        sparse.csr_matrix((np.ones(words.size), coordinates), (n_samples, n_features))
    )


def make_mixture(rng: Rng, n_samples: int, n_features: int) -> np.ndarray:
    """Twelve Gaussians of unequal sizes, each with its own diagonal covariance."""
    groups = (12 * rng.random(n_samples) ** 2).astype(int)
    rows = (
        rng.standard_normal((n_samples, n_features), np.float32)
        * rng.lognormal(-0.5, 0.5, (12, n_features))[groups]
    )
    return rows + rng.normal(10, 4, (12, n_features))[groups]


def make_sheet(rng: Rng, n_samples: int, n_features: int) -> np.ndarray:
    """A nonlinear two-dimensional manifold with Gaussian noise."""
    waves = rng.standard_normal((n_samples, 2)) @ rng.standard_normal(
        (2, n_features)
    ) + rng.uniform(0, 6, n_features)
    return np.sin(waves.astype(np.float32)) + 0.02 * rng.standard_normal(
        (n_samples, n_features), np.float32
    )


def make_embeddings(rng: Rng, n_samples: int, n_features: int) -> np.ndarray:
    """Unit rows with 2,000 overlapping topics and a power-law spectrum, like text embeddings."""
    spectrum = (np.arange(1, n_features + 1) ** -0.4).astype(np.float32)
    rows = rng.standard_normal((n_samples, n_features), np.float32)
    rows += rng.standard_normal((2000, n_features), np.float32)[
        (2000 * rng.random(n_samples) ** 2).astype(int)
    ]
    rotation = np.linalg.qr(rng.standard_normal((n_features, n_features)))[0].astype(np.float32)
    rows = rows @ (spectrum[:, None] * rotation)
    rows /= np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
    return rows


def make_ordered(rng: Rng, n_samples: int, n_features: int) -> np.ndarray:
    """`mixture`, sorted by its first column."""
    rows = make_mixture(rng, n_samples, n_features)
    return rows[np.argsort(rows[:, 0])]


def make_rounded(rng: Rng, n_samples: int, n_features: int) -> np.ndarray:
    """`mixture` rounded to integers, with a third of the rows identical."""
    rows = np.round(make_mixture(rng, n_samples, n_features))
    rows[rng.random(n_samples) < 1 / 3] = rows[0]
    return rows


def make_outlier(rng: Rng, n_samples: int, n_features: int) -> np.ndarray:
    """`mixture` with one row multiplied by 1e9."""
    rows = make_mixture(rng, n_samples, n_features)
    rows[n_samples // 3] *= 1e9
    return rows


def make_baskets(rng: Rng, n_samples: int, n_features: int) -> Any:
    """Sparse rows of 16 entries, each concentrated in one of 30 column ranges."""
    items = (
        (rng.integers(0, 30, (n_samples, 1)) / 30 + rng.random((n_samples, 16)) ** 3 / 4)
        % 1
        * n_features
    )
    coordinates = np.repeat(np.arange(n_samples), 16), items.astype(int).ravel()
    return sparse.csr_matrix(
        (rng.uniform(0.5, 1.5, items.size), coordinates), (n_samples, n_features)
    )


GENERATORS: dict[str, Callable[[Rng, int, int], Any]] = {
    generator.__name__.removeprefix("make_"): generator
    for generator in (
        *(
            make_photo,
            make_uniform,
            make_blobs,
            make_skewed,
            make_duplicates,
            make_chain,
            make_topics,
            make_embeddings,
        ),
        *(
            make_mixture,
            make_sheet,
            make_ordered,
            make_rounded,
            make_outlier,
            make_baskets,
        ),  # only the sweep uses these
    )
}

DATASET_FILES = {
    "birch1": "labelled/birch1.npz",
    "crime": "geo/houston_crime.npz",
    "lidar": "cloud/lone_star.npz",
    "terrain": "cloud/isprs_csite3.npz",
    "worms": "labelled/worms_2.npz",
    "shuttle": "tabular/shuttle.npz",
    "letter": "tabular/letter.npz",
    "hubble": "media/hubble_deep_field.jpg",
    "retina": "media/retina.jpg",
    "news": "text/bbc_news.csv.gz",
}
"""Paths relative to the `--data` directory."""


def _read_dataset(path: Path) -> Any:
    if path.suffix == ".npz":
        return np.load(path)["X"]
    if path.suffix == ".jpg":
        from PIL import Image

        return np.asarray(Image.open(path)).reshape(-1, 3) / 255
    import csv
    import gzip

    from sklearn.feature_extraction.text import TfidfVectorizer

    with gzip.open(path, "rt", encoding="utf-8", newline="") as lines:
        return TfidfVectorizer().fit_transform(row["text"] for row in csv.DictReader(lines))


def is_available(case: Case, directory: Path | None) -> bool:
    return case.dataset in GENERATORS or (
        directory is not None and (directory / DATASET_FILES[case.dataset]).exists()
    )


def to_dense(rows: Any) -> np.ndarray:
    return rows.toarray() if sparse.issparse(rows) else rows


def compute_reference_distances(rows: Any, X: Any, metric: str = "euclidean") -> np.ndarray:
    """Return float64 distances between dense or sparse rows."""
    if not sparse.issparse(rows) and not sparse.issparse(X):
        return cdist(rows, X, metric)
    from sklearn.metrics import pairwise_distances

    return pairwise_distances(rows.astype(np.float64), X.astype(np.float64), metric)


def make_inputs(case: Case, directory: Path | None = None) -> Inputs:
    rng = np.random.default_rng([case.n_samples, case.n_features])
    if directory is not None and case.dataset in DATASET_FILES:
        X = _read_dataset(directory / DATASET_FILES[case.dataset])[: case.n_samples]
    else:
        X = GENERATORS[case.dataset](rng, case.n_samples, case.n_features)
    X = X.astype(case.dtype)
    # Duplicate initial centers leave a cluster empty, which each library relocates differently.
    candidates = to_dense(X[rng.permutation(case.n_samples)[: 4 * case.k + 64]])
    first_indices = {row.tobytes(): i for i, row in reversed(list(enumerate(candidates)))}
    return Inputs(X, candidates[sorted(first_indices.values())[: case.k]])
