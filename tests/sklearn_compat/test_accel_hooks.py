"""The patch raises `RuntimeError` if a private attribute of another library is missing."""

import pytest
import sklearn.cluster

import gpucluster
from gpucluster.accel import _runner
from gpucluster.accel._hooks import PATCH_HOOKS, RUNNER_HOOK

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize("path", [".".join(hook) for hook in PATCH_HOOKS])
def test_missing_hook_raises_before_patching(path, monkeypatch):
    monkeypatch.delattr(path)
    with pytest.raises(RuntimeError, match=path):
        gpucluster.patch_sklearn()
    assert sklearn.cluster.KMeans is not gpucluster.KMeans


def test_missing_runner_hook_raises(monkeypatch):
    path = ".".join(RUNNER_HOOK)
    monkeypatch.delattr(path)
    with pytest.raises(RuntimeError, match=path):
        _runner._run_module("this", sets_argv=False)
