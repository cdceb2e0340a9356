"""The emulated suite detects mutated kernels, and the CuPy mock rejects what CuPy would."""

import numpy as np
import pytest
from scipy import sparse

from gpucluster.backend import get_backend, kernel_source
from tests.support.affinity_propagation import assert_asymmetric_messages_match_reference
from tests.support.datasets import make_data
from tests.support.distance import (
    assert_mixed_precision_matches_reference,
    assert_near_ties_match_reference,
    assert_pairwise_correct_for_data_kind,
    assert_pairwise_correct_for_shape,
)
from tests.support.kernel_sweeps import run_with_race_detector
from tests.support.kmeans import (
    assert_fused_steps_match_single_steps,
    assert_kmeans_correct_for_data_kind,
    assert_kmeans_correct_for_shape,
    assert_seeds_match_sklearn,
)
from tests.support.neighbors import (
    assert_enclosed_node_is_linked,
    assert_search_correct_in_many_launches,
)
from tests.support.pairwise_linkage import (
    assert_linkage_matches_scipy,
    assert_linkage_valid_with_ties,
    reduce_linkage_thresholds,
)
from tests.support.scores import assert_silhouettes_match_reference, make_imbalanced_labels
from tests.support.ward import assert_ward_matches_reference, force_tree_search

pytestmark = pytest.mark.emulator_only


def check_distances():
    assert_pairwise_correct_for_shape(129, 65, 129)
    assert_pairwise_correct_for_shape(7, 296, 5)


def check_ties():
    assert_pairwise_correct_for_data_kind("euclidean", "grid", np.float32)
    assert_near_ties_match_reference(0, np.asarray, "euclidean")


def check_means():
    assert_kmeans_correct_for_data_kind("euclidean", "normal", np.float64)
    assert_kmeans_correct_for_shape(3, 300)


def check_stopping():
    for tolerance in 0, 0.01:
        assert_fused_steps_match_single_steps("euclidean", tolerance, 3)


def check_medians():
    assert_kmeans_correct_for_data_kind("manhattan", "normal", np.float32)


def check_seeding():
    assert_seeds_match_sklearn(True, 700, 2, None, np.asarray)


def check_sparse_ties():
    assert_near_ties_match_reference(1e4, sparse.csr_array, "euclidean")


def check_silhouettes():
    data = np.random.default_rng(0).random((300, 3))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(
            "gpucluster.backend.cuda.scores.cluster_distances.MIN_ROWS_FOR_SYMMETRIC", 0
        )
        monkeypatch.setattr(
            "gpucluster.backend.cuda.scores.cluster_distances.SYMMETRIC_BLOCK_ROWS", 128
        )
        assert_silhouettes_match_reference(data, make_imbalanced_labels(data, 5))


def check_messages():
    assert_asymmetric_messages_match_reference()


def make_search_check(assertion_name):
    return lambda: assert_search_correct_in_many_launches(assertion_name)


def check_ward():
    with pytest.MonkeyPatch.context() as monkeypatch:
        force_tree_search(monkeypatch)
        assert_ward_matches_reference(make_data("grid", 200, 4))


def check_linkages():
    with pytest.MonkeyPatch.context() as monkeypatch:
        assert_linkage_matches_scipy("average", 300)
        reduce_linkage_thresholds(monkeypatch)
        assert_linkage_valid_with_ties("average", "repeated-rows")


BARRIER = "__syncthreads();"
# The file, the text to replace, the index of its occurrence, the replacement, and the check to run.
MUTATIONS = {
    "no barrier before staging": ("tile.cuh", BARRIER, 0, "", check_distances),
    "no barrier after staging": ("tile.cuh", BARRIER, 1, "", check_distances),
    "no wait for copies": ("tile.cuh", "wait_async_copies();", 0, "", check_distances),
    "vector index off by one": (
        "tile.cuh",
        "vector >= vector_count",
        0,
        "vector > vector_count",
        check_distances,
    ),
    "column index off by one": (
        "tile.cuh",
        "get_column(c) < column_count",
        0,
        "get_column(c) <= column_count",
        check_distances,
    ),
    "no barrier before strips": ("pairwise.cu", BARRIER, 0, "", check_distances),
    "no warp barrier in strips": ("pairwise.cu", "__syncwarp();", 1, "", check_distances),
    "output row off by one": (
        "pairwise.cu",
        "row_count - i + 3",
        0,
        "row_count - i + 4",
        check_distances,
    ),
    "tie broken by highest index": ("argmin.cuh", "rdist < best", 0, "rdist <= best", check_ties),
    "no error margin": (
        "argmin.cuh",
        "select_own_row(second) > threshold",
        0,
        "select_own_row(second) > tile.select_own_row(best)",
        check_ties,
    ),
    "packing error ignored": ("pack.cuh", "value - quantized", 0, "0.0", check_ties),
    "queue overflow": (
        "argmin.cuh",
        "queue_size == QUEUE_CAPACITY",
        0,
        "queue_size > QUEUE_CAPACITY",
        check_ties,
    ),
    "wrong warp mask": ("common.cuh", "(get_lane_index() & -lanes)", 0, "0", check_means),
    "carry dropped": ("common.cuh", "+ low < low", 0, "< 0u", check_means),
    "bounds row off by one": (
        "argmin.cu",
        "i < end && update",
        0,
        "i <= end && update",
        check_means,
    ),
    "stale lower bound": ("bounds.cuh", "- *shifts.max_shift", 0, "", check_means),
    "no barrier before reading the queues": ("argmin.cu", BARRIER, 0, "", check_means),
    "no barrier after reading the queues": ("argmin.cu", BARRIER, 1, "", check_means),
    "empty cluster ignored": (
        "steps.cuh",
        "record.has_empty_cluster",
        0,
        "0",
        check_stopping,
    ),
    "convergence ignored": (
        "steps.cuh",
        "<= TOLERANCE_UNIT + 1",
        0,
        "== ~0ull",
        check_stopping,
    ),
    "no barrier after clearing sums": ("cluster_sums.cu", BARRIER, 0, "", check_means),
    "no barrier before merging sums": ("cluster_sums.cu", BARRIER, 1, "", check_means),
    "no barrier after cluster weight": ("means.cuh", BARRIER, 0, "", check_means),
    "no barrier after counting": ("medians.cu", BARRIER, 1, "", check_medians),
    "no barrier after candidate costs": ("initialization.cu", BARRIER, 0, "", check_seeding),
    "no barrier after prefix sums": ("initialization.cu", BARRIER, 5, "", check_seeding),
    "no barrier between halves": (
        "cluster_distances.cu",
        f"if (half) {BARRIER}",
        0,
        "",
        check_silhouettes,
    ),
    "no barrier before summation": ("cluster_distances.cu", BARRIER, 1, "", check_silhouettes),
    "no barrier before top two": ("messages.cu", BARRIER, 0, "", check_messages),
    "partial sums are not cleared": ("messages.cu", "partials[u] != 0", 0, "false", check_messages),
    "sparse tie not refined": (
        "sparse.cu",
        "is_best_candidate > 1",
        0,
        "is_best_candidate > 99",
        check_sparse_ties,
    ),
    "no barrier before refinement": (
        "traversal.cuh",
        "__syncwarp();",
        0,
        "",
        make_search_check("assert_nearest_neighbors"),
    ),
    "refine queue not flushed": (
        "traversal.cuh",
        "if (queue_size)",
        0,
        "if (0)",
        make_search_check("assert_weights_within"),
    ),
    "no barrier before mirroring": ("nn_chain.cu", BARRIER, 1, "", check_linkages),
    "no barrier after row argmin": ("nn_chain.cu", BARRIER, 2, "", check_linkages),
    "no barrier before chain step": ("nn_chain.cu", BARRIER, 3, "", check_linkages),
    "linkage bound ignored": (
        "nn_chain.cu",
        "min_linkage > state.bounds[tip]",
        0,
        "false",
        check_linkages,
    ),
    "k-NN radius too large": ("knn_linkage.cu", "(1 - RELATIVE_MARGIN)", 0, "2", check_linkages),
    "tied component edge skipped": (
        "boruvka.cu",
        "lower_bound <= bound",
        0,
        "lower_bound < bound",
        make_search_check("assert_minimum_edges"),
    ),
    "contained node not connected": (
        "radius.cu",
        "if (is_contained) root",
        0,
        "if (0) root",
        assert_enclosed_node_is_linked,
    ),
    "no barrier after sharing distances": ("ward_search.cu", "__syncwarp();", 1, "", check_ward),
    "tie broken by visit order": (
        "ward_clusters.cuh",
        "other_rank < rank",
        0,
        "false",
        check_ward,
    ),
    "no barrier after sorting": (
        "tree_build.cu",
        BARRIER,
        3,
        "",
        make_search_check("assert_weights_within"),
    ),
}


# These give correct results under the emulator's schedule, so only the race detector finds them.
RACE_MUTATIONS = {
    "blocks add without an atomic": (
        "cluster_sums.cu",
        "atomicAdd((u64*)sums.limbs + element, accumulators[element])",
        0,
        "sums.limbs[element] += accumulators[element]",
        "sweep_lloyd_rows",
    ),
    "warps count without an atomic": (
        "sampling.cu",
        "atomicAdd(block_counts + N_EXPONENTS + labels[i], 1)",
        0,
        "block_counts[N_EXPONENTS + labels[i]]++",
        "sweep_weighted_costs",
    ),
    "ballot replaces warp barrier": (
        "cluster_sums.cu",
        "__syncwarp();",
        0,
        "__ballot_sync(FULL_WARP_MASK, 1);",
        "sweep_lloyd_rows",
    ),
}


@pytest.fixture
def inject_mutation(monkeypatch):
    """Replace one occurrence of some text in a kernel file, until the test ends."""
    from gpucluster.backend.cuda import launch
    from gpucluster.backend.cuda.distance.argmin import has_tensor_cores

    backend = get_backend(None)
    read_source = kernel_source.read_source
    assert has_tensor_cores(backend)

    def replace_source(file, old, occurrence, new):
        parts = read_source(file).split(old)
        assert len(parts) > occurrence + 1, f"{file} has changed: update this mutation"
        mutated = old.join(parts[: occurrence + 1]) + new + old.join(parts[occurrence + 1 :])
        monkeypatch.setattr(
            kernel_source,
            "read_source",
            lambda name: mutated if name == file else read_source(name),
        )
        # `launch_count` seeds the thread schedule, which must not depend on earlier tests.
        monkeypatch.setattr("tests.emulator.kernels.RawKernel.launch_count", 0)
        launch._compile_kernel.cache_clear()

    yield replace_source
    launch._compile_kernel.cache_clear()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MUTATIONS)
def test_mutation_is_detected(inject_mutation, name):
    from tests.emulator import KernelFault

    *mutation, run_check = MUTATIONS[name]
    inject_mutation(*mutation)
    with pytest.raises((AssertionError, KernelFault, ValueError)):
        run_check()


@pytest.mark.parametrize("name", RACE_MUTATIONS)
def test_race_mutation_is_detected(inject_mutation, device, name):
    from tests.emulator import KernelFault

    *mutation, sweep_name = RACE_MUTATIONS[name]
    inject_mutation(*mutation)
    with pytest.raises(KernelFault, match="data race"):
        run_with_race_detector(sweep_name, 257, device)


def test_tensor_core_mismatch_falls_back_to_float32(inject_mutation, monkeypatch):
    inject_mutation("warp_tile.cuh", "y.elements[w]),", 0, "y.elements[0]),")
    monkeypatch.setattr("gpucluster.backend.cuda.distance.argmin._tensor_core_results", {})
    with pytest.warns(RuntimeWarning, match="disagree with the float32 kernel"):
        check_distances()
    assert_mixed_precision_matches_reference("ee", "euclidean")


def test_mock_rejects_implicit_host_access():
    import cupy

    array = cupy.arange(4)
    for invalid_call in (
        np.asarray,
        np.sqrt,
        list,
        lambda a: a + np.ones(4),
        lambda a: np.ones(4) * a,
    ):
        with pytest.raises(TypeError):
            invalid_call(array)
    with pytest.raises(AttributeError):
        array.tolist()
    assert isinstance(array.sum(), cupy.ndarray)
    scalar_view = array[0]
    array.fill(7)
    assert int(scalar_view) == 7
    assert np.isnan(cupy.empty(3).get()).all()


@pytest.mark.parametrize(
    "invalid_call, message",
    [
        (lambda xp: xp.cumsum(xp.arange(4) / 3), "order of this floating-point sum"),
        (lambda xp: xp.add.at(xp.zeros(4), xp.arange(4), 0.1), "no reproducible atomic"),
        (lambda xp: xp.full(1, 2.0**63).astype(np.int64), "saturates"),
        (lambda xp: xp.arange(4).partition(np.int64(1)), "NumPy integer"),
        (lambda xp: xp.arange(4).max(initial=0), "takes initial"),
        (lambda xp: (a := xp.arange(4)).__setitem__(slice(1, 4), a[:3]), "overlapping"),
    ],
)
def test_mock_raises_where_cupy_differs_from_numpy(invalid_call, message):
    import cupy

    with pytest.raises((AssertionError, TypeError), match=message):
        invalid_call(cupy)


def test_half_conversion_matches_numpy():
    import cupy

    all_halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = np.unique(all_halves[np.abs(all_halves) <= 2**15]).astype(np.float32)
    midpoints = (halves[1:] + halves[:-1]) / 2
    values = np.concatenate([halves, midpoints, np.nextafter(midpoints, 0)])
    code = """extern "C" __global__ void convert(float* values, int n) {
      for (int i = threadIdx.x; i < n; i += 32)
        values[i] = half_to_float(float_to_half(values[i]));
    }"""
    converted = cupy.asarray(values)
    cupy.RawKernel(code, "convert")((1,), (32,), (converted, np.int32(len(values))))
    assert (converted.get() == values.astype(np.float16)).all()
