"""Runs each test on up to three devices: the CPU, the CUDA emulator, and a real GPU."""

import os

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.requirements import require_emulator  # noqa: E402

DEVICES = ("cpu", "emulator", "cuda")


def pytest_addoption(parser):
    parser.addoption("--device", choices=DEVICES, help="default: cpu and emulator")
    parser.addoption("--no-pool", action="store_true", help="disable CuPy's memory pool")


def pytest_configure(config):
    # First-use checks would add launches to the first test. test_selfcheck.py enables them.
    os.environ["GPUCLUSTER_SELF_CHECK"] = "0"
    if config.getoption("--no-pool"):
        import cupy

        cupy.cuda.set_allocator(None)


def pytest_generate_tests(metafunc):
    requested_device = metafunc.config.getoption("--device")
    metafunc.parametrize(
        "device", [requested_device] if requested_device else DEVICES[:2], indirect=True
    )


def pytest_collection_modifyitems(config, items):
    def is_selected(item):
        device = item.callspec.params["device"]
        marker_names = {m.name for m in item.iter_markers()}
        if "cpu_only" in marker_names or "emulator_only" in marker_names:
            return f"{device}_only" in marker_names
        if "cuda_path" in marker_names and device == "cpu":
            return False
        return device != "emulator" or "large" not in marker_names

    items[:] = filter(is_selected, items)


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """Make the device the default of every call, and of child processes."""
    if request.param == "emulator":
        require_emulator()
        from tests import emulator

        emulator.install_cupy_mock()
    monkeypatch.setenv("GPUCLUSTER_DEVICE", "cpu" if request.param == "cpu" else "cuda")
    return request.param
