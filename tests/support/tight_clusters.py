"""Groups whose spread is tiny relative to their distance from any origin, and rows along curves."""

import numpy as np

SENTINEL = -999_999_999
TIGHT_KINDS = (
    "one-sentinel",
    "two-sentinels",
    "sentinel-columns",
    "huge-sentinel",
    "half-zero-timestamps",
    "dates",
    "distant-groups",
    "many-groups",
    "dense-core",
    "multiscale",
)


def make_tight_rows(kind, n, d, dtype=np.float64, seed=0):
    """Normal rows, displaced according to `kind`. The groups' centers do not depend on `seed`."""
    rng = np.random.default_rng([seed, n, d])
    X = rng.standard_normal((n, d))
    centers = np.random.default_rng(d).standard_normal((max(4, n // 200), d))
    if kind == "one-sentinel":
        X[rng.random(n) < 0.6, 0] = SENTINEL
    elif kind == "two-sentinels":  # all distances between the two groups nearly tie
        X[::3, 0] = SENTINEL
        X[1::3, 0] = -888_888_888
    elif kind == "sentinel-columns":
        X[:, :3][rng.random(X[:, :3].shape) < 0.3] = SENTINEL
        X[:, -1] = rng.standard_normal(n)
    elif kind == "huge-sentinel":  # all distances between the groups tie exactly
        X[::2, 0] = 1e30
    elif kind == "half-zero-timestamps":
        X[:, 0] = np.where(rng.random(n) < 0.5, 0, 1.7e9 + 10 * X[:, 0])
    elif kind == "dates":
        X[:, 0] = 1.7e12 + 8.64e7 * rng.integers(0, len(centers), n)
    elif kind == "distant-groups":
        X += 1e9 * centers[rng.integers(0, 3, n)]
    elif kind == "many-groups":
        X += 1e9 * centers[rng.integers(0, len(centers), n)]
    elif kind == "dense-core":
        X[::2] = 1 + 1e-10 * X[::2]
    elif kind == "multiscale":
        X *= 10.0 ** (-12 * rng.integers(0, 3, (n, 1)))
    else:
        raise ValueError(f"Unknown kind {kind!r}.")
    return X.astype(dtype)


def make_curve(kind, n, d=2):
    """Rows whose gaps grow along a curve, so that each Ward merge depends on the previous one."""
    steps = np.linspace(0, 30, n)
    if kind == "spiral":
        X = np.column_stack([steps * np.cos(steps), steps * np.sin(steps)])
    elif kind == "geometric":
        X = np.column_stack([np.exp(steps), np.zeros(n)])
    elif kind == "squares":  # integers on two parallel lines, with ties
        X = np.column_stack([(np.arange(n) // 2) ** 2.0, np.arange(n) % 2 * 1000.0])
    elif kind == "distant-spirals":
        X = make_curve("spiral", n) + 1e9 * (np.arange(n)[:, None] % 2)
    else:
        raise ValueError(f"Unknown kind {kind!r}.")
    return X if d == 2 else X @ np.linalg.qr(np.random.default_rng(d).normal(size=(d, 2)))[0].T
