"""Generation of each algorithm's flags from its estimator's signature and docstring."""

import argparse
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from numbers import Integral
from typing import Any

import gpucluster

from .terminal import get_verbosity

ALGORITHMS = {
    "kmeans": ("KMeans", "k spherical clusters; the usual first choice"),
    "minibatch-kmeans": ("MiniBatchKMeans", "k-means on mini-batches; faster, less accurate"),
    "dbscan": ("DBSCAN", "clusters of any shape at one density, and noise"),
    "hdbscan": ("HDBSCAN", "clusters of any shape and density, and noise"),
    "mean-shift": ("MeanShift", "a cluster for each peak of the density"),
    "agglomerative": (
        "AgglomerativeClustering",
        "a hierarchy, cut into k clusters or at a distance",
    ),
    "birch": ("Birch", "small subclusters from one pass, grouped into k"),
    "spectral": ("SpectralClustering", "k clusters of any shape, by cutting a graph"),
    "affinity-propagation": ("AffinityPropagation", "exemplars among a few thousand rows"),
}

PARAMETER_PREFIX = "parameter_"
"""The prefix of the `Namespace` attributes that are estimator parameters."""

_COMMON_PARAMETERS = {"device", "random_state", "verbose"}
_API_ONLY_PARAMETERS = re.compile(r"copy|memory|compute_.*|store_.*|gen_.*")  # no effect on labels
_UNSUPPORTED_OPTIONS = re.compile(r"precomputed|haversine|nan_euclidean|additive_chi2|pyfunc")
_API_ONLY_TERMS = re.compile(
    r"precomputed|haversine|callable|function of|gpucluster\.|metric_params|fit_predict"
)
_FALLBACK_HELP = {"n_clusters": "The number of clusters.", "max_iter": "The iteration limit."}
_DERIVED_DEFAULTS = {
    ("kmeans", "n_init"): "Up to 10, as the size of the data allows.",
    ("minibatch-kmeans", "n_init"): "Up to 10, as the size of the data allows.",
    ("dbscan", "eps"): "Estimated from the distances between neighbors.",
    ("birch", "threshold"): "Estimated from the distances between neighbors; 0.5 with -k none.",
    ("spectral", "gamma"): "Estimated from the distances between neighbors.",
    ("spectral", "affinity"): "Usually rbf; nearest_neighbors for large data or outliers.",
    ("agglomerative", "linkage"): "Ward's under the Euclidean metric, and otherwise average.",
}
_DISTANCE_PARAMETERS = ("eps", "cluster_selection_epsilon", "distance_threshold")


def get_estimator_class(algorithm: str) -> Any:
    return getattr(gpucluster, ALGORITHMS[algorithm][0])


def _get_parameter_description(estimator: Any, name: str) -> str:
    """Return the docstring entry of parameter `name`, resolving "As in `KMeans`" references."""
    section = (inspect.getdoc(estimator) or "").partition("Attributes\n---")[0]
    entry = re.search(rf"^((?:\w+, )*{name}(?:, \w+)*)(?: : .*)?\n((?:    .*\n)*)", section, re.M)
    if entry is None:
        return ""
    text = " ".join(entry[2].split())
    if reference := re.match(r"As (?:in|for) `(\w+)`[.;]", text):
        extra_text = text[reference.end() :] if entry[1] == name else ""
        return _get_parameter_description(getattr(gpucluster, reference[1]), name) + extra_text
    return text


def _format_help(description: str, name: str) -> str:
    description = re.sub(r", unless `metric_params`[^.]*", "", description)
    sentences = re.split(r"(?<=\.) (?=[A-Z\"`])", description)
    text = " ".join(sentence for sentence in sentences if not _API_ONLY_TERMS.search(sentence))
    return re.sub(r"\bNone\b", '"none"', text.replace("`", "")).strip() or _FALLBACK_HELP.get(
        name, ""
    )


def _make_converter(
    intervals: list[Any], choices: list[str], allows_none: bool
) -> Callable[[str], Any]:
    expected = " or ".join([*map(str, intervals), *choices, *["none"] * allows_none])
    if not intervals:
        expected = f"one of {', '.join(choices)}"

    def convert_value(text: str) -> Any:
        if text.lower() in choices:
            return text.lower()
        if allows_none and text.lower() == "none":
            return None
        for interval in intervals:
            with suppress(ValueError):
                number = int(text) if interval.type is Integral else float(text)
                if interval.is_satisfied_by(number):
                    return number
        hint = " For coordinates, use --lat and --lon." * (text == "haversine")
        raise argparse.ArgumentTypeError(f"must be {expected}; got {text!r}.{hint}")

    return convert_value


def add_parameters(parser: argparse.ArgumentParser, algorithm: str) -> None:
    """Add a flag for each parameter that has an effect and a value expressible as a string."""
    from .._sklearn_compat import Interval, StrOptions

    estimator = get_estimator_class(algorithm)
    group = parser.add_argument_group(algorithm)
    for name, parameter in inspect.signature(estimator).parameters.items():
        description = _get_parameter_description(estimator, name)
        constraints = estimator._parameter_constraints[name]
        if (
            name in _COMMON_PARAMETERS
            or _API_ONLY_PARAMETERS.fullmatch(name)
            or "unused" in description
        ):
            continue
        intervals = [constraint for constraint in constraints if isinstance(constraint, Interval)]
        choices = [
            choice
            for constraint in constraints
            if isinstance(constraint, StrOptions)
            for choice in constraint.options
        ]
        choices = sorted(choice for choice in choices if not _UNSUPPORTED_OPTIONS.search(choice))
        text = _format_help(description, name)
        argument_options = dict[str, Any]()
        if constraints == ["boolean"]:
            argument_options["action"] = argparse.BooleanOptionalAction
        elif intervals or len(choices) > 1:
            argument_options["type"] = _make_converter(intervals, choices, None in constraints)
            is_integer = intervals and intervals[0].type is Integral
            argument_options["metavar"] = "N" if is_integer else "X" if intervals else "NAME"
            text += f" One of {', '.join(choices)}." * (not intervals)
        else:
            continue
        flags = ["-k"] * (name == "n_clusters") + [f"--{name.replace('_', '-')}"]
        default = str(parameter.default).lower()
        if (algorithm, name) in _DERIVED_DEFAULTS:
            text += f" {_DERIVED_DEFAULTS[algorithm, name]}"
            default = "derived"
        text = f"{text} (default: {default})".strip().replace("%", "%%")
        group.add_argument(
            *flags,
            dest=PARAMETER_PREFIX + name,
            default=argparse.SUPPRESS,
            help=text,
            **argument_options,
        )
    if algorithm.endswith("kmeans"):
        text = (
            "Move misplaced centers and refit while the inertia falls. On unless --n-init is "
            "given or the data is very large. (default: derived)"
        )
        group.add_argument("--refine", action=argparse.BooleanOptionalAction, help=text)


def get_explicit_parameters(options: argparse.Namespace) -> dict[str, Any]:
    """Return the estimator parameters that flags set."""
    return {
        name.removeprefix(PARAMETER_PREFIX): value
        for name, value in vars(options).items()
        if name.startswith(PARAMETER_PREFIX)
    }


def make_estimator(options: argparse.Namespace) -> tuple[Any, str | None]:
    """Return the estimator, and its coordinate system for --lat and --lon (`None` without them)."""
    from .preprocessing.preprocessor import (
        CARTESIAN_COORDINATES,
        EARTH_RADIUS,
        SPHERICAL_COORDINATES,
    )

    estimator = get_estimator_class(options.algorithm)()
    supported = estimator.get_params()
    explicit = get_explicit_parameters(options)
    if unsupported := explicit.keys() - supported.keys():
        raise ValueError(f"{options.algorithm} has no --{min(unsupported)}.")
    if explicit.get("distance_threshold") is not None and explicit.setdefault("n_clusters", None):
        raise ValueError("give either -k or --distance-threshold.")
    if "linkage" in supported and explicit.get("metric", "euclidean") not in ("euclidean", "l2"):
        explicit.setdefault("linkage", "average")  # Ward's linkage is Euclidean only
    coordinates = None
    if options.lat is not None:
        if "metric" in explicit:
            raise ValueError("--metric cannot be used with --lat and --lon, which set the metric.")
        if "eps" in supported and "eps" not in explicit:
            raise ValueError("with --lat and --lon, give --eps in meters.")
        constraints = estimator._parameter_constraints.get("metric", [])
        supports_haversine = any(
            "haversine" in getattr(constraint, "options", ()) for constraint in constraints
        )
        coordinates = (
            SPHERICAL_COORDINATES
            if supports_haversine and (supported | explicit).get("linkage") != "ward"
            else CARTESIAN_COORDINATES
        )
        if coordinates == SPHERICAL_COORDINATES:
            explicit |= {
                name: explicit[name] / EARTH_RADIUS
                for name in _DISTANCE_PARAMETERS
                if explicit.get(name)
            }
            explicit["metric"] = "haversine"
    common = {"device": options.device, "random_state": options.seed, "verbose": get_verbosity()}
    estimator.set_params(
        **explicit, **{name: common[name] for name in common.keys() & supported.keys()}
    )
    estimator._validate_params()
    return estimator, coordinates
