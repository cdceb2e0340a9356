"""scikit-learn's estimator checks, for every estimator."""

import pytest
from sklearn.utils.estimator_checks import estimator_checks_generator

import gpucluster as gc

CPU_ONLY = pytest.mark.cpu_only
ESTIMATORS_WITH_MARKS = [
    (gc.KMeans(2, n_init=2, max_iter=5), []),
    (gc.MiniBatchKMeans(2, n_init=2, max_iter=5, batch_size=10), []),
    (gc.HDBSCAN(), []),
    (gc.DBSCAN(), [CPU_ONLY]),
    (gc.MeanShift(max_iter=5), [CPU_ONLY]),
    (gc.AgglomerativeClustering(), [CPU_ONLY]),
    (gc.AgglomerativeClustering(linkage="single"), [CPU_ONLY]),
    (gc.FeatureAgglomeration(), [CPU_ONLY]),
    (gc.Birch(), [CPU_ONLY, pytest.mark.filterwarnings("ignore:Number of subclusters found")]),
    (
        gc.SpectralClustering(3, n_init=2, random_state=0),
        [CPU_ONLY, pytest.mark.filterwarnings("ignore::UserWarning")],
    ),
    (gc.AffinityPropagation(), [CPU_ONLY, pytest.mark.filterwarnings("ignore")]),
    (gc.VectorQuantizer(2, max_iter=5), [CPU_ONLY]),
]

# scikit-learn expects the same two checks to fail for its own k-means estimators.
KMEANS_ESTIMATORS = gc.KMeans, gc.MiniBatchKMeans, gc.VectorQuantizer
KMEANS_EXPECTED_FAILURES = {
    f"check_sample_weight_equivalence_on_{form}_data" for form in ("dense", "sparse")
}
RANDOM_DRAWS_XFAIL = pytest.mark.xfail(reason="repeated or shuffled rows change the random draws")


def generate_check_parameters():
    for template, marks in ESTIMATORS_WITH_MARKS:
        for estimator, check in estimator_checks_generator(template):
            name = check.func.__name__
            is_xfail = isinstance(template, KMEANS_ESTIMATORS) and name in KMEANS_EXPECTED_FAILURES
            check_marks = [*marks, RANDOM_DRAWS_XFAIL] if is_xfail else marks
            check_id = f"{type(estimator).__name__}-{name}"
            yield pytest.param(estimator, check, marks=check_marks, id=check_id)


@pytest.mark.parametrize("estimator, check", list(generate_check_parameters()))
def test_scikit_learn_checks(estimator, check):
    check(estimator)
