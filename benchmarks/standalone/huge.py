"""K-means and a score on one array of over 2**31 values. It needs 13 GiB of memory."""

import math
import time

import numpy as np

_N_CLUSTERS = 8
_BLOCK_ROWS = 1024


def main(n_samples: int = 2**21 + 2**13, n_features: int = 1024) -> None:
    """The last cluster starts after element 2**31, so a 32-bit offset cannot address it."""
    from gpucluster import KMeans, set_memory_budget
    from gpucluster.metrics import calinski_harabasz_score

    rng = np.random.default_rng(0)
    # Well separated, so that seeding also finds the small cluster.
    centers = rng.integers(-999, 999, (_N_CLUSTERS, n_features))
    noise = rng.integers(-2, 3, (_BLOCK_ROWS // 2, n_features))
    noise = np.concatenate([noise, -noise]).astype(np.float32)  # zero mean
    block_labels = np.append(
        np.arange(n_samples // _BLOCK_ROWS - 4) % (_N_CLUSTERS - 1), [_N_CLUSTERS - 1] * 4
    )
    X = np.empty((n_samples, n_features), np.float32)
    labels = np.repeat(block_labels, _BLOCK_ROWS)
    for block, label in zip(X.reshape(-1, _BLOCK_ROWS, n_features), block_labels, strict=True):
        np.add(noise, centers[label].astype(np.float32), out=block)
    within = len(block_labels) * np.square(noise, dtype=float).sum()
    sizes = np.bincount(labels)
    between = sizes @ np.square(centers - sizes @ centers / n_samples).sum(axis=1)

    model = KMeans(_N_CLUSTERS, random_state=0, device="cpu")
    calls = {
        "KMeans.fit": lambda: np.array_equal(
            model.fit(X).cluster_centers_[model.labels_[::_BLOCK_ROWS]], centers[block_labels]
        ),
        "KMeans.predict": lambda: np.array_equal(model.predict(X), model.labels_),
        "KMeans.score": lambda: math.isclose(-model.score(X), within),
        "calinski_harabasz_score": lambda: math.isclose(
            calinski_harabasz_score(X, labels, device="cpu"),
            between / (_N_CLUSTERS - 1) / within * (n_samples - _N_CLUSTERS),
        ),
    }
    set_memory_budget(2 * X.nbytes)  # prevents streaming
    try:
        print(f"| Call on {n_samples:,} x {n_features:,} | Seconds |\n|---|--:|")
        for name, is_correct in calls.items():
            start_time = time.perf_counter()
            if not is_correct():
                raise SystemExit(f"{name} returned an incorrect result.")
            print(f"| `{name}` | {time.perf_counter() - start_time:.1f} |", flush=True)
    finally:
        set_memory_budget(None)


if __name__ == "__main__":
    main()
