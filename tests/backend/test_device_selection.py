"""Warnings and errors for an unavailable or invalid device."""

import sys

import numpy as np
import pytest

import gpucluster
from gpucluster import KMeans
from gpucluster.backend import devices
from gpucluster.cli import main


@pytest.fixture
def driver_without_cupy(monkeypatch):
    caches = devices.get_cuda_unavailable_reason, devices._auto_uses_cuda
    monkeypatch.setattr(devices, "has_nvidia_driver", lambda: True)
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("GPUCLUSTER_DEVICE")
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.mark.cpu_only
def test_without_cupy_auto_warns_once_and_cuda_raises(driver_without_cupy, capsys, monkeypatch):
    monkeypatch.setattr("gpucluster.dispatch.MIN_GPU_WORK", -np.inf)
    with pytest.warns(UserWarning, match="CuPy is not installed") as caught:
        assert [KMeans(2).fit(np.eye(3)).device_ for _ in range(2)] == ["cpu", "cpu"]
    assert len(caught) == 1
    with pytest.raises(gpucluster.CudaUnavailableError, match="CuPy is not installed"):
        KMeans(2, device="cuda").fit(np.eye(3))
    assert main(["info"]) == 0
    assert "unavailable: CuPy is not installed" in capsys.readouterr().out
    assert main(["demo", "--device", "cuda"]) == 1
    assert "CuPy is not installed" in capsys.readouterr().err


@pytest.mark.cpu_only
def test_invalid_device_variable_raises(monkeypatch):
    monkeypatch.setenv("GPUCLUSTER_DEVICE", "gpu")
    with pytest.raises(ValueError, match="GPUCLUSTER_DEVICE must be"):
        KMeans(2).fit(np.eye(3))
