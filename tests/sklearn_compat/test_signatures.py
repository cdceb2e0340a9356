"""Public signatures contain scikit-learn's parameters, in order and with the same defaults."""

import inspect
from importlib import import_module

import pytest


@pytest.mark.cpu_only
@pytest.mark.parametrize("module", ["cluster", "metrics", "metrics.cluster"])
def test_signatures_extend_sklearn(module):
    modules = [import_module(f"{library}.{module}") for library in ("gpucluster", "sklearn")]
    for name in modules[0].__all__:
        if name in ("CalinskiHarabasz", "Contingency", "DaviesBouldin", "Silhouette", "linkage"):
            continue
        if (module, name) == ("metrics", "contingency_matrix"):
            continue  # scikit-learn exports it only from `metrics.cluster`
        actual, expected = (
            [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
            for function in (getattr(namespace, name) for namespace in modules)
        )
        if name == "HDBSCAN":  # scikit-learn 1.10 changed the default of `copy` from "warn"
            expected = [(*p[:2], True) if p[0] == "copy" else p for p in expected]
        assert [p for p in actual if p in expected] == expected, name
