"""`gpucluster score`."""

import argparse
import time
from typing import Any

import numpy as np

from ...backend import check_device
from ...backend.metric import NATIVE_METRICS
from ...dispatch import select_backend
from ...metrics.cluster import Contingency
from ...workloads import estimate_pairs
from ..output.report import print_report
from ..output.summary import (
    NOISE,
    describe_centers,
    describe_clusters,
    describe_input,
    describe_quality,
)
from ..preprocessing.columns import select_columns
from ..preprocessing.features import Features, fit_preprocessor, normalize_category, read_categories
from ..preprocessing.preprocessor import SPHERICAL_COORDINATES, Preprocessor
from ..tables.readers import open_table
from ..tables.table import NO_LABEL, Table
from ..terminal import quote_text


def _describe_agreement(
    table: Table, column: int, labels: np.ndarray, options: argparse.Namespace
) -> dict[str, Any]:
    truth = read_categories(table, column, options.missing)[0]
    if not (is_comparable := (truth >= 0) & (labels != NO_LABEL)).any():
        raise ValueError(f"no row of {table.source} has both a label and a known class.")
    contingency = Contingency(truth[is_comparable], labels[is_comparable], device=options.device)
    return {
        "truth": table.names[column],
        "rows": int(is_comparable.sum()),
        "has_noise": bool((labels[is_comparable] == NOISE).any()),
        "scores": {
            "adjusted_rand": contingency.adjusted_rand(),
            "adjusted_mutual_info": contingency.adjusted_mutual_info(),
            "normalized_mutual_info": contingency.normalized_mutual_info(),
            "homogeneity": contingency.homogeneity(),
            "completeness": contingency.completeness(),
            "fowlkes_mallows": contingency.fowlkes_mallows(),
        },
    }


def _resolve_metric(options: argparse.Namespace) -> str:
    supported = sorted(NATIVE_METRICS - {"haversine"})
    if options.metric is not None and (options.lat is not None or options.metric not in supported):
        raise ValueError(
            f"--metric must be one of {', '.join(supported)}, and cannot be used with --lat and "
            f"--lon; got {options.metric!r}."
        )
    return "haversine" if options.lat is not None else options.metric or "euclidean"


def run_command(options: argparse.Namespace) -> None:
    metric = _resolve_metric(options)
    check_device(options.device)
    with open_table(options) as table:
        column = table.get_column_index(options.labels, "--labels")
        truth = None if options.truth is None else table.get_column_index(options.truth, "--truth")
        reserved = ({} if truth is None else {truth: "the truth"}) | {column: "the labels"}
        selection = select_columns(table, options, reserved)
        codes, names = read_categories(table, column, options.missing)
        if not names:
            raise ValueError(f"the column {quote_text(table.names[column])} holds no labels.")
        noise_key = normalize_category(options.noise)
        label_by_code = [
            NOISE if normalize_category(name) == noise_key else i for i, name in enumerate(names)
        ]
        labels = np.array([*label_by_code, NO_LABEL], np.int32)[codes]
        has_features = truth is None or bool(selection.numeric or selection.categorical)
        required_masks = {table.names[column]: codes >= 0}
        if has_features:
            coordinates = SPHERICAL_COORDINATES if options.lat is not None else None
            features = fit_preprocessor(table, options, coordinates, selection, required_masks)
        else:
            features = Features(table, selection, Preprocessor([]), required_masks)
        complete_labels = labels if features.row_indices is None else labels[features.row_indices]
        X = features.get_matrix() if has_features else None
        start_time = time.perf_counter()
        report = describe_input(features)
        if has_features:
            report |= describe_centers(complete_labels, features.preprocessor, X, options.device)
            report["scores"] = describe_quality(
                X, complete_labels, metric, options.seed, options.device
            )
        else:
            report |= describe_clusters(complete_labels)
        for cluster in report["clusters"]:
            cluster["label"] = names[cluster["label"]]
        if truth is not None:
            report["agreement"] = _describe_agreement(table, truth, labels, options)
        device = select_backend(options.device, estimate_pairs("scores", X, metric=metric)).name
        report |= {"device": device, "seconds": time.perf_counter() - start_time}
        report["notes"] = table.notes + features.notes
    print_report(report, options.json)
