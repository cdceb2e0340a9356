"""`gpucluster quantize`."""

import argparse
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...quantize import quantize_audio, quantize_image
from ..output.report import format_field, print_report
from ..terminal import format_count, get_verbosity

_MEDIA_TYPES = {".png": "image", ".wav": "audio"}


def run_command(options: argparse.Namespace) -> None:
    media_type = _MEDIA_TYPES.get(Path(options.output).suffix.lower())
    if media_type is None:
        raise ValueError(f"-o {options.output} must end in .png for an image or .wav for audio.")
    if options.n_clusters < 1:
        raise ValueError(f"-k must be at least 1; got {options.n_clusters}.")
    if options.exact_alpha and media_type != "image":
        raise ValueError("--exact-alpha is for images.")

    arguments = options.file, options.n_clusters, options.output
    settings = {"random_state": options.seed, "device": options.device, "verbose": get_verbosity()}
    start_time = time.perf_counter()
    result: Any
    if media_type == "image":
        result = quantize_image(*arguments, exact_alpha=options.exact_alpha, **settings)
    else:
        result = quantize_audio(*arguments, **settings)
    report = {
        "file": options.file,
        **(_describe_image if media_type == "image" else _describe_audio)(result),
        "bytes": result.sizes._asdict(),
        "device": result.device,
        "seconds": time.perf_counter() - start_time,
        "wrote": [options.output],
    }
    report["notes"] = [*_iter_notes(report)]
    if options.json:
        print_report(report, as_json=True)
    else:
        print("\n".join(_iter_report_lines(report)))


def _describe_image(result: Any) -> dict[str, Any]:
    height, width = result.codes.shape
    return {"width": width, "height": height, "colors": len(result.palette), "psnr": result.psnr}


def _describe_audio(result: Any) -> dict[str, Any]:
    shape = {"frames": len(result.codes), "channels": result.codes[0].size, "rate": result.rate}
    return {**shape, "levels": len(result.levels), "snr": result.snr}


def _iter_notes(report: dict[str, Any]) -> Iterator[str]:
    sizes = report["bytes"]
    if "levels" in report:
        yield "A WAV file stores samples, not codes, so its size does not depend on -k."
    elif sizes["output_file"] > sizes["input_file"]:
        yield "The PNG is larger than the input. JPEG, WebP and AVIF suit photographs better."
    if report.get("colors", 0) > 256:
        yield "A PNG palette holds 256 entries at most, so this file has none."


def _format_size_change(input_bytes: int, output_bytes: int) -> str:
    return f"{input_bytes:,} -> {output_bytes:,} bytes ({output_bytes / input_bytes:.1%})"


def _iter_report_lines(report: dict[str, Any]) -> Iterator[str]:
    yield format_field("file", report["file"])
    if "colors" in report:
        yield format_field("image", f"{report['width']:,} x {report['height']:,}")
        yield format_field("colors", f"{report['colors']:,}")
    else:
        duration = report["frames"] / report["rate"]
        channels = format_count(report["channels"], "channel")
        yield format_field("audio", f"{duration:,.1f} s, {channels}, {report['rate']:,} Hz")
        yield format_field("levels", f"{report['levels']:,}")
    ratio_key = "psnr" if "colors" in report else "snr"
    sizes = report["bytes"]
    decibels = (
        f"{report[ratio_key]:.2f} dB" if math.isfinite(report[ratio_key]) else "infinite: no loss"
    )
    yield format_field(ratio_key.upper(), decibels)
    yield format_field("on disk", _format_size_change(sizes["input_file"], sizes["output_file"]))
    yield format_field(
        "as codes", f"{_format_size_change(sizes['raw'], sizes['coded'])}, both uncompressed"
    )
    yield format_field("device", report["device"])
    yield format_field("time", f"{report['seconds']:.3f} s, with reading and writing")
    yield format_field("wrote", report["wrote"][0])
    yield from (format_field("note", note) for note in report["notes"])
