"""`gpucluster choose-k`."""

import argparse
import time
from typing import Any

import numpy as np

from ...backend import check_device
from ...selection._choose_k import compare_ks
from ..algorithms import make_estimator
from ..defaults import Settings, fit_with_defaults
from ..output.files import check_outputs, write_outputs
from ..output.report import print_report
from ..output.summary import describe_centers, describe_input
from ..preprocessing.features import fit_preprocessor
from ..tables.readers import open_table
from ..terminal import format_count, get_verbosity

_DEFAULT_K_SPAN = 8


def run_command(options: argparse.Namespace) -> None:
    check_outputs(options)
    model, coordinates = make_estimator(options)
    check_device(options.device)
    if options.max_k is not None and options.max_k < max(2, options.min_k):
        raise ValueError(
            f"--max-k must be at least 2 and at least --min-k ({options.min_k}); got "
            f"{options.max_k}."
        )
    settings_by_k: dict[int, Settings] = {}

    def fit_model(candidate: Any, X: Any) -> tuple[Any, Any]:
        fitted, settings_by_k[candidate.n_clusters] = fit_with_defaults(candidate, X, options)
        return fitted, fitted.labels_

    with open_table(options) as table:
        features = fit_preprocessor(table, options, coordinates)
        max_k = options.max_k or max(
            2, options.min_k, min(options.min_k + _DEFAULT_K_SPAN, features.n_samples - 1)
        )
        if max_k >= features.n_samples:
            row_count_text = format_count(features.n_samples, "complete row")
            raise ValueError(
                f"{table.source} has {row_count_text}, too few to score {max_k:,} clusters; see "
                "--max-k."
            )
        X = features.get_matrix()
        k_values = range(options.min_k, max_k + 1)
        start_time = time.perf_counter()
        model.set_params(verbose=0)
        result = compare_ks(
            X, k_values, model, fit_model, "auto", options.seed, get_verbosity(), None
        )
        seconds = time.perf_counter() - start_time
        labels = np.asarray(result.labels)
        scores = [
            {name: np.asarray(column[i]).tolist() for name, column in result.table.items()}
            for i in range(len(k_values))
        ]
        report = {
            "algorithm": options.algorithm,
            "seed": options.seed,
            # A hierarchy is fitted once, for the first k.
            "settings": settings_by_k.get(result.k, settings_by_k[k_values[0]]),
            **describe_input(features),
            "k": result.k,
            "reason": result.reason,
            "table": scores,
            **describe_centers(labels, features.preprocessor, X, options.device, result.estimator),
            "device": result.estimator.device_,
            "seconds": seconds,
        }
        report["wrote"] = write_outputs(
            options, features, labels, result.estimator, lambda f: result.plot(f.subplots(2, 2))
        )
        report["notes"] = table.notes + features.notes
    print_report(report, options.json, repr(result))
