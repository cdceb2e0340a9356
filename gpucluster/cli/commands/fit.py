"""`gpucluster fit`."""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np

from ...backend import check_device
from ..algorithms import make_estimator
from ..defaults import fit_with_defaults
from ..output.files import check_outputs, write_outputs
from ..output.plot import draw_fit
from ..output.report import print_report
from ..output.summary import describe_centers, describe_input, describe_quality
from ..preprocessing.features import fit_preprocessor
from ..tables.readers import open_table
from ..terminal import format_count


def run_command(options: argparse.Namespace) -> None:
    check_outputs(options)
    model, coordinates = make_estimator(options)
    check_device(options.device)
    with open_table(options) as table:
        features = fit_preprocessor(table, options, coordinates)
        if (n_clusters := getattr(model, "n_clusters", None) or 0) > features.n_samples:
            row_count_text = format_count(features.n_samples, "complete row")
            raise ValueError(
                f"{table.source} has {row_count_text}, too few for {n_clusters:,} clusters; see -k."
            )
        X = features.get_matrix()
        start_time = time.perf_counter()
        model, settings = fit_with_defaults(model, X, options)
        labels = np.asarray(model.labels_)
        seconds = time.perf_counter() - start_time
        metric = getattr(model, "metric", "euclidean")
        p = getattr(model, "p", None)
        report = {
            "algorithm": options.algorithm,
            "seed": options.seed,
            "settings": settings,
            **describe_input(features),
            **describe_centers(labels, features.preprocessor, X, options.device, model),
            "scores": describe_quality(X, labels, metric, options.seed, options.device, p),
            "device": model.device_,
            "seconds": seconds,
        }
        title = f"{Path(options.file).name}: {options.algorithm}"
        draw_plot = partial(draw_fit, features=features, X=X, labels=labels, title=title)
        report["wrote"] = write_outputs(options, features, labels, model, draw_plot)
        report["notes"] = table.notes + features.notes
    print_report(report, options.json)
