"""NVIDIA's compiler accepts every kernel for every supported architecture. Needs no driver."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.gpu.compile import APPROX_OPS, VARIANTS
from benchmarks.gpu.kernels import CASES, compile_source, main, parse_resource_usage
from gpucluster.backend import kernel_source
from tests.support.requirements import skip_outside_ci

pytestmark = pytest.mark.cpu_only

ARCHITECTURES = (75, 80, 89, 90, 120)
SPILL_FREE_KERNELS = {
    "update_messages",
    "assign_rows",
    "compute_pairwise_distances",
    "filter_candidates_dense",
    "accumulate_cluster_distances",
    "multiply_rbf_kernel",
}
MAX_SPILL_BYTES = 128  # in any other kernel


@pytest.fixture(scope="module")
def nvrtc():
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        skip_outside_ci(f"NVRTC is not installed: {error}")
    return nvrtc


def parse_spill_bytes(log):
    usage_by_kernel = parse_resource_usage(log)
    assert usage_by_kernel, log
    return {name: usage.spill_bytes for name, usage in usage_by_kernel.items()}


def test_every_file_has_variants():
    assert set(VARIANTS) == set(kernel_source.get_kernel_files().values())


def test_duplicate_kernel_name_raises(monkeypatch):
    monkeypatch.setattr(
        kernel_source, "read_source", lambda file: 'extern "C" __global__ void duplicate()'
    )
    with pytest.raises(ValueError, match="both have a kernel named duplicate"):
        kernel_source.get_kernel_files.__wrapped__()


@pytest.mark.parametrize(
    "file, constants",
    [(file, constants) for file, variants in VARIANTS.items() for constants in variants],
    ids=str,
)
def test_kernels_compile_without_warnings_or_spills_in_tiles(nvrtc, file, constants):
    source = kernel_source.inline_includes(file, constants)
    with ThreadPoolExecutor() as pool:
        logs = list(
            pool.map(lambda architecture: compile_source(source, architecture)[0], ARCHITECTURES)
        )
    for architecture, log in zip(ARCHITECTURES, logs, strict=True):
        assert "warning" not in log
        for name, spill_bytes in parse_spill_bytes(log).items():
            assert spill_bytes <= (0 if name in SPILL_FREE_KERNELS else MAX_SPILL_BYTES), (
                f"sm_{architecture}: {name}"
            )


def test_register_spill_is_detected(nvrtc):
    source = kernel_source.inline_includes("argmin.cu", APPROX_OPS[0])
    constrained_source = source.replace(
        "__launch_bounds__(ASSIGN_LAUNCH_BOUNDS)", "__launch_bounds__(1024)"
    )
    assert parse_spill_bytes(compile_source(constrained_source, 80)[0])["assign_rows"]


def test_resource_usage_report(nvrtc, capsys):
    assert {case.kernel for case in CASES} <= set(kernel_source.get_kernel_files())
    main(["--sm", "86", "--kernel", "filter_candidates_dense"])
    assert ", 0 B, 12 |" in capsys.readouterr().out  # three blocks of 64 features fit in 100 KB
