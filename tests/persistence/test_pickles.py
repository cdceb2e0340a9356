"""Pickles hold the saved-model state, and those of version 0.1.0 survive moves and renames."""

import copy
import pickle
import pickletools
import sys

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cityblock

import gpucluster as gc
from gpucluster.cluster._base import PICKLED_STATE_KEY
from gpucluster.state import codecs, migration
from tests.support.saved_models import (
    CASES,
    ESTIMATORS,
    PICKLE_DIRECTORY,
    X_NEW,
    X,
    collect_outputs,
)

pytestmark = pytest.mark.cpu_only


class Subclass(gc.HDBSCAN):
    pass


class SubclassWithSetstate(gc.HDBSCAN):
    def __setstate__(self, state):
        vars(self).update(state)


def copy_by_pickle(model):
    return pickle.loads(pickle.dumps(model))


def assert_same_outputs(actual_model, expected_model):
    actual = collect_outputs(actual_model)
    expected = collect_outputs(expected_model)
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_array_equal(actual[name], expected[name], name, strict=True)


@pytest.mark.parametrize("case", CASES)
def test_pickle_names_no_private_class_or_attribute(case):
    model = CASES[case]()
    if hasattr(model, "set_output"):
        model.set_output(transform="default")
    collect_outputs(model)
    assert not [name for name in model.__getstate__() if name.startswith("_")]
    strings = {value for _, value, _ in pickletools.genops(pickle.dumps(model)) if value}
    modules = {value for value in strings if str(value).startswith("gpucluster.")}
    assert modules <= {type(model).__module__, gc.KMeans.__module__}
    assert_same_outputs(copy_by_pickle(model), model)


def test_deferred_birch_batch_is_completed_before_pickling():
    model = gc.Birch(threshold=0.1, n_clusters=None).fit(X).partial_fit(X_NEW[:2])
    assert not [name for name in model.__getstate__() if name.startswith("_")]
    assert len(copy_by_pickle(model).labels_) == 2


def test_every_codec_attribute_exists():
    """An optional attribute that is renamed only in its estimator would not be saved."""
    models = [fit() for fit in CASES.values()]
    for codec in (model._state_codec for model in models):
        actual = {name for model in models if model._state_codec is codec for name in vars(model)}
        assert {*codec.stored.values(), *codec.converted} <= actual


@pytest.mark.parametrize("name", ESTIMATORS)
def test_unfitted_model_stays_unfitted(name):
    model = ESTIMATORS[name]()
    assert vars(copy_by_pickle(model)) == vars(model)


@pytest.mark.parametrize("estimator_class", [gc.HDBSCAN, Subclass, SubclassWithSetstate])
@pytest.mark.parametrize("make_copy", [copy_by_pickle, copy.copy, copy.deepcopy])
def test_callables_subclasses_and_extra_attributes_survive(estimator_class, make_copy):
    model = estimator_class(4, metric=cityblock).fit(X)
    model.note = "public"
    model._note = "private"
    model.labels_ = ["assigned"] * len(X)
    restored = make_copy(model)
    assert type(restored) is estimator_class
    assert (restored.note, restored._note, restored.labels_) == ("public", "private", model.labels_)
    assert_array_equal(restored.predict(X_NEW), model.predict(X_NEW))


def test_random_state_parameter_stays_shared_with_fitted_state():
    restored = copy_by_pickle(CASES["MiniBatchKMeans-stream"]())
    assert restored.random_state is restored._random_state
    assert isinstance(restored.__getstate__()[PICKLED_STATE_KEY]["stream"], np.random.RandomState)


@pytest.mark.parametrize("case", ["HDBSCAN", "AgglomerativeClustering-single", "Birch"])
def test_joblib_loads_memory_maps(case, tmp_path):
    model = CASES[case]()
    joblib.dump(model, tmp_path / "model.joblib")
    assert_same_outputs(joblib.load(tmp_path / "model.joblib", mmap_mode="c"), model)


def test_migration_restores_removed_module(monkeypatch):
    old_module = "gpucluster.removed_package.tuples"
    monkeypatch.setitem(migration._CLASSES, f"{old_module}.Old", codecs.Kernel)
    migration.register_old_classes()
    try:
        assert pickle.loads(f"c{old_module}\nOld\n.".encode()) is codecs.Kernel
    finally:
        del sys.modules[old_module]


def test_migration_renames_attributes(monkeypatch):
    codec = codecs.BIRCH_CODEC._replace(converted=("_renamed_tree", "_renamed_dtype"))
    monkeypatch.setattr(migration, "_ATTRIBUTES", [(codec, ("_tree", "_dtype"))])
    monkeypatch.setattr(gc.Birch, "_state_codec", codec)
    model = pickle.loads((PICKLE_DIRECTORY / "Birch.pickle").read_bytes())["fitted"]
    assert {name for name in vars(model) if name.startswith("_")} == set(codec.converted)
