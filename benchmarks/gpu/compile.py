"""Fill CuPy's kernel cache on all cores, so that concurrent test workers compile little."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from gpucluster.backend import kernel_source
from gpucluster.backend.packing import L1, L2_EXPANDED_16BIT, L2_UNEXPANDED, LINF

APPROX_OPS = [
    {"DISTANCE_OP": distance_op} for distance_op in (L2_UNEXPANDED, L1, LINF, L2_EXPANDED_16BIT)
]
UNEXPANDED_OPS = [
    {**distance_op, "REAL": real} for distance_op in APPROX_OPS[:3] for real in ("float", "double")
]
SUMS = [{**variant, "BLOCKED_SUMMATION": 0} for variant in UNEXPANDED_OPS] + [
    {**UNEXPANDED_OPS[0], "BLOCKED_SUMMATION": 1}
]
TYPES = [{"INPUT_DTYPE": dtype} for dtype in range(4)]
WORDS = ("double", "float", "unsigned short", "unsigned short")
TREES = [
    {"DISTANCE_OP": distance_op, "PROJECTED_DIMS": dims}
    for distance_op, dims in [
        (L2_UNEXPANDED, 2),
        (L2_UNEXPANDED, 3),
        (LINF, 4),
        (L1, 8),
        (L2_UNEXPANDED, 16),
        (L2_EXPANDED_16BIT, 32),
    ]
]
TREES += [{**TREES[index], "FLOAT64_BOXES": 1} for index in (0, 2, 5)]

# Each value of each constant appears at least once.
VARIANTS = {
    "radius.cu": TREES,
    "boruvka.cu": TREES,
    "bounds.cu": [{}],
    "ward_clusters.cu": TYPES,
    "knn.cu": TREES,
    "duplicates.cu": [{"WORD_TYPE": "unsigned"}, {"WORD_TYPE": "unsigned short"}],
    "graphs.cu": [{}],
    "linkage_matrix.cu": [{}],
    "nn_chain.cu": [{}],
    "lloyd.cu": [{"WORD_TYPE": "float"}, {"WORD_TYPE": "unsigned short"}],
    "candidate_filter.cu": APPROX_OPS,
    "candidate_filter_sparse.cu": [{}],
    "means.cu": [{}],
    "medians.cu": TYPES,
    "messages.cu": [{"REAL": "float"}, {"REAL": "double"}],
    "minkowski.cu": [{}],
    "argmin.cu": APPROX_OPS,
    "node_ranges.cu": [{"REAL": "float"}, {"REAL": "double"}, {"REAL": "int"}],
    "pack.cu": [{**dtype, "WORD_TYPE": word} for dtype, word in zip(TYPES, WORDS, strict=True)],
    "cluster_distances.cu": SUMS,
    "matmul.cu": [{}],
    "rbf.cu": UNEXPANDED_OPS[:2],
    "reciprocal.cu": [{}],
    "segmented_reduce.cu": [{"REAL": "float"}, {"REAL": "double"}],
    "reductions.cu": TYPES,
    "initialization.cu": [{}],
    "union_find.cu": [{}],
    "knn_linkage.cu": [{}],
    "argmin_split.cu": APPROX_OPS,
    "sparse.cu": [{}],
    "pairwise.cu": SUMS,
    "cluster_sums.cu": [{**dtype, "USE_SHARED_SUMS": dtype["INPUT_DTYPE"] % 2} for dtype in TYPES],
    "tree_build.cu": TREES,
    "ward_search.cu": [
        tree for tree in TREES if tree["DISTANCE_OP"] in (L2_UNEXPANDED, L2_EXPANDED_16BIT)
    ],
    "sampling.cu": [{}],
}
_EUCLIDEAN_TREES = [
    {"DISTANCE_OP": L2_UNEXPANDED, "PROJECTED_DIMS": 4},
    {"DISTANCE_OP": L2_UNEXPANDED, "PROJECTED_DIMS": 8},
    {"DISTANCE_OP": L2_EXPANDED_16BIT, "PROJECTED_DIMS": 16},
]


def compile_variant(file: str, constants: dict[str, object]) -> None:
    from gpucluster.backend.cuda.launch import get_kernel

    name = next(name for name, home in kernel_source.get_kernel_files().items() if home == file)
    get_kernel(name, **constants)


def main() -> None:
    jobs = [
        (file, constants)
        for file, variants in VARIANTS.items()
        for constants in variants + _EUCLIDEAN_TREES * ("PROJECTED_DIMS" in variants[0])
    ]
    jobs.sort(key=lambda job: "PROJECTED_DIMS" not in job[1])  # the tree's kernels take longest
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_variant, *zip(*jobs, strict=True)))
    print(f"Compiled {len(jobs)} variants.")


if __name__ == "__main__":
    main()
