"""Behavior on Windows and macOS, against mocks of their system interfaces."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import local
from types import SimpleNamespace

import psutil
import pytest

from gpucluster.algorithms.spectral import serial_blas
from gpucluster.backend import get_backend

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize("error_class", [RuntimeError, OSError])
def test_memory_check_works_without_swap_counters(monkeypatch, error_class):
    def raise_error():
        raise error_class("Performance counters may be disabled.")

    monkeypatch.setattr(psutil, "swap_memory", raise_error)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**29))
    get_backend("cpu").check_available_memory(2**29, "The job")
    with pytest.raises(MemoryError, match=r"512\.0 MiB are free"):
        get_backend("cpu").check_available_memory(2**30, "The job")


class MockAccelerate(local):
    threading_model = 0

    def BLASGetThreading(self):
        return self.threading_model

    def BLASSetThreading(self, threading_model):
        self.threading_model = threading_model


def test_accelerate_is_single_threaded_in_each_calling_thread(monkeypatch):
    library = MockAccelerate()
    monkeypatch.setattr(serial_blas, "_load_accelerate", lambda: library)

    def get_models_during_and_after():
        with serial_blas.use_serial_blas():
            during = library.threading_model
        return during, library.threading_model

    with serial_blas.use_serial_blas(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(get_models_during_and_after).result() == (1, 0)
        assert get_models_during_and_after() == (1, 1)
    assert library.threading_model == 0


@pytest.mark.parametrize("library, is_used", [(MockAccelerate(), True), (object(), False)])
def test_accelerate_is_used_only_with_its_threading_functions(monkeypatch, library, is_used):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(ctypes, "CDLL", lambda path: library)
        loaded = serial_blas._load_accelerate.__wrapped__()
    assert (loaded is library) == is_used
