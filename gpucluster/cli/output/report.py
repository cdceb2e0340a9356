"""Printing of a command's report as text or JSON."""

import json
import math
from collections.abc import Iterator
from typing import Any

from ..terminal import escape_control_characters, format_count, format_list, format_table

_MAX_CLUSTERS = 30
_MAX_TABLE_COLUMNS = 8
_MAX_TABLE_ROWS = 40


def _replace_non_finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON cannot represent, with `None`."""
    if isinstance(value, dict):
        return {name: _replace_non_finite(item) for name, item in value.items()}
    if isinstance(value, list):
        return [*map(_replace_non_finite, value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def format_field(name: str, text: str) -> str:
    return f"{name + ':':<10}{escape_control_characters(text)}"


def _iter_input_lines(report: dict[str, Any]) -> Iterator[str]:
    yield format_field("file", report["file"])
    row_count = report["rows"]
    labeled_count = report["labelled_rows"]
    skipped = report["skipped_rows"]
    counts_by_reason = {
        "with a missing value": row_count - labeled_count - sum(skipped.values()),
        **skipped,
    }
    unlabeled_text = format_list(
        f"{count:,} {reason}" for reason, count in counts_by_reason.items() if count
    )
    yield format_field(
        "rows",
        f"{labeled_count:,} of {row_count:,}; without a label: {unlabeled_text}"
        if unlabeled_text
        else f"{row_count:,}",
    )
    if report["missing"]:
        yield format_field(
            "missing", format_list(f"{name} ({n:,})" for name, n in report["missing"].items())
        )
    if report["columns"]:
        yield format_field(
            "columns", format_list(report["columns"]) + "; scaled" * report["scaled"]
        )
    by_reason: dict[str, list[str]] = {}
    for name, reason in report["left_out"].items():
        by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        yield format_field("left out", f"{format_list(names)} ({reason})")


def _format_flag(name: str, value: Any) -> str:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    return f"--{flag} {value}"


def _format_column(values: list[Any]) -> list[str]:
    """Format numbers with 4 significant digits, or more if needed to distinguish them."""
    if isinstance(values[0], str):
        return values
    max_magnitude = max(map(abs, values))
    span = max(values) - min(values)
    if not 1e-4 < max_magnitude < 1e12:
        return [f"{value:.6g}" for value in values]
    magnitude = min(max_magnitude, 10 * span) if span > 1e-9 * max_magnitude else max_magnitude
    decimals = max(0, 3 - math.floor(math.log10(magnitude)))
    return [f"{value:z.{decimals}f}" for value in values]


def _iter_cluster_lines(report: dict[str, Any]) -> Iterator[str]:
    clusters = report["clusters"]
    noise_count = report["noise"]
    total = noise_count + sum(cluster["size"] for cluster in clusters)
    largest_indices = sorted(range(len(clusters)), key=lambda i: -clusters[i]["size"])[
        :_MAX_CLUSTERS
    ]
    displayed = [clusters[i] for i in sorted(largest_indices)]
    if displayed:
        names = list(displayed[0].get("centre", ()))
        is_transposed = len(names) > max(4, len(displayed)) and len(displayed) <= _MAX_TABLE_COLUMNS
        displayed_names = names[: _MAX_TABLE_ROWS if is_transposed else _MAX_TABLE_COLUMNS]
        columns = [
            ["cluster", *(str(cluster["label"]) for cluster in displayed)],
            ["size", *(f"{cluster['size']:,}" for cluster in displayed)],
            ["share", *(f"{cluster['size'] / total:.1%}" for cluster in displayed)],
            *(
                [name, *_format_column([c["centre"][name] for c in displayed])]
                for name in displayed_names
            ),
        ]
        yield from [
            "",
            *format_table(columns if is_transposed else list(zip(*columns, strict=True))),
        ]
        truncations = [f"the largest {len(displayed)} clusters"] * (len(displayed) < len(clusters))
        truncations += [f"the first {len(displayed_names)} columns"] * (
            len(displayed_names) < len(names)
        )
        if truncations:
            yield f"These are {' and '.join(truncations)}. --json gives all."
        yield ""
    yield format_field("clusters", f"{len(clusters):,}")
    yield format_field("noise", f"{format_count(noise_count, 'row')} ({report['noise_share']:.1%})")


def _iter_score_lines(report: dict[str, Any]) -> Iterator[str]:
    if (scores := report["scores"]) is None:
        yield format_field(
            "scores", "none: they need two clusters or more, and fewer clusters than rows"
        )
        return
    error = scores["silhouette_error"]
    metric = scores["metric"]
    silhouette = f"silhouette {scores['silhouette']:.3f}" + f" +/- {error:.3f}" * (error > 0)
    parts = [
        f"{silhouette} ({metric})",
        f"Calinski-Harabasz {scores['calinski_harabasz']:.5g}",
        f"Davies-Bouldin {scores['davies_bouldin']:.3f}",
    ]
    yield format_field("scores", ", ".join(parts) + "; noise left out" * (report["noise"] > 0))
    if scores["rows"] < sum(cluster["size"] for cluster in report["clusters"]):
        yield format_field("sampled", f"the scores are those of {scores['rows']:,} random rows")
    if scores["silhouette_rows"] < scores["rows"]:
        sample_size = scores["silhouette_rows"]
        row_count = scores["rows"]
        yield format_field(
            "sampled",
            f"the silhouette scores {sample_size:,} random rows against all {row_count:,}",
        )


def _iter_report_lines(report: dict[str, Any], body: str) -> Iterator[str]:
    yield from _iter_input_lines(report)
    if settings := report.get("settings"):
        yield format_field("settings", " ".join(_format_flag(*item) for item in settings.items()))
    if body:
        yield from ["", body]
    if "clusters" in report:
        yield from _iter_cluster_lines(report)
    if "scores" in report:
        yield from _iter_score_lines(report)
    if agreement := report.get("agreement"):
        scores = [[name.replace("_", " "), f"{x:.4f}"] for name, x in agreement["scores"].items()]
        noise = ", with noise as one more cluster" * agreement["has_noise"]
        yield format_field(
            "truth", f"{agreement['truth']}, in {format_count(agreement['rows'], 'row')}{noise}"
        )
        yield from (" " * 10 + line for line in format_table(scores))
    yield format_field("device", report["device"])
    yield format_field("time", f"{report['seconds']:.3f} s, without reading and writing")
    if report.get("wrote"):
        yield format_field("wrote", format_list(report["wrote"]))
    yield from (format_field("note", note) for note in report["notes"])


def print_report(report: dict[str, Any], as_json: bool, body: str = "") -> None:
    """Print `report`. `body` is preformatted text that appears only in the text format."""
    if as_json:
        print(json.dumps(_replace_non_finite(report), indent=2, allow_nan=False))
    else:
        print("\n".join(_iter_report_lines(report, body)))
