"""Scalar quantization of audio samples."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ..files import FilePath
from ._audio_files import Recording, get_array_format, read_recording, write_wav
from ._jobs import (
    QuantizationContext,
    Sizes,
    as_numeric_array,
    check_count,
    check_output,
    is_path,
    open_context,
    to_decibels,
)
from ._quantizer import get_code_dtype
from ._unique_values import iter_block_slices, look_up_values

_MIN_BINS = 2**15
_BINS_PER_LEVEL = 16


@dataclass(frozen=True, eq=False)
class QuantizedAudio:
    """The result of `quantize_audio`.

    Attributes
    ----------
    samples : NumPy array
        `levels[codes]`, with the shape and dtype of the input. Integer samples from a file are
        left-aligned in int16 or int32, and its surround channels are in WAV order.
    levels : NumPy array of shape (levels,)
        The quantization levels, ascending.
    codes : NumPy array of shape (frames,) or (frames, channels)
        The index of each sample's level, in the smallest sufficient unsigned dtype.
    rate : int or None
        The sample rate in frames per second, if known.
    snr : float
        The signal-to-noise ratio in decibels; infinite if the quantization is lossless.
    sizes : Sizes
        The byte counts before and after quantization.
    device : str
        The device that ran the quantization.
    """

    levels: np.ndarray = field(repr=False)
    codes: np.ndarray = field(repr=False)
    rate: int | None
    snr: float
    sizes: Sizes
    device: str

    @cached_property
    def samples(self) -> np.ndarray:
        """The decoded samples, computed on first access."""
        return look_up_values(np, self.levels, self.codes)


def quantize_audio(
    audio: Any,
    n_levels: int = 256,
    output: FilePath | None = None,
    *,
    rate: int | None = None,
    random_state: Any = 0,
    verbose: int = 0,
    device: str | None = None,
) -> QuantizedAudio:
    """Replace each sample with the nearest of at most `n_levels` values, fitted by k-means.

    Parameters
    ----------
    audio : path, or array of shape (frames,) or (frames, channels)
        A WAV file, or another that libsndfile reads, such as FLAC. All channels share the levels.
    n_levels : int, default=256
        The maximum number of quantization levels.
    output : path, default=None
        A WAV file to write, with the input's rate, channels and sample format.
    rate : int, default=None
        The sample rate in frames per second. Required to write an array to `output`.
    random_state : int, RandomState or None, default=0
        Seeds the k-means initialization.
    verbose, device
        As in `KMeans`.

    Returns
    -------
    result : QuantizedAudio
        The levels, the codes and the signal-to-noise ratio.

    Examples
    --------
    >>> quantize_audio(np.array([-900, -700, 0, 10, 20], np.int16), 2).samples
    array([-800, -800,   10,   10,   10], dtype=int16)
    """
    max_levels = check_count("n_levels", n_levels)
    check_output(output, ".wav", audio)
    recording = _load_recording(audio, rate, output is not None)
    samples = recording.samples
    with open_context(
        samples.ravel(order="K"), max_levels, device, random_state, verbose
    ) as context:
        is_short_integer = samples.dtype.kind != "f" and samples.itemsize <= 2
        quantize = _quantize_unique_values if is_short_integer else _quantize_binned_values
        levels, codes, snr = quantize(context, recording, max_levels)
    codes = codes.reshape(samples.shape)
    if output is not None:
        write_wav(output, levels, codes, recording)
    sample_bytes = recording.format.size if recording.format else samples.itemsize
    sizes = Sizes.from_counts(codes.size, len(levels), sample_bytes, audio, output)
    return QuantizedAudio(levels, codes, recording.rate, snr, sizes, context.backend.name)


def _load_recording(audio: Any, rate: int | None, is_written: bool) -> Recording:
    rate = None if rate is None else check_count("rate", rate)
    if is_path(audio):
        recording = read_recording(audio)
        if rate not in (None, recording.rate):
            raise ValueError(f"rate is {rate}, but the file's is {recording.rate}.")
        return recording._replace(samples=as_numeric_array(recording.samples, "The recording"))
    samples = as_numeric_array(audio, "audio")
    if samples.ndim not in (1, 2) or samples.dtype.kind == "b":
        raise ValueError(
            "audio must be numbers of the shape (frames,) or (frames, channels); got "
            f"{samples.dtype} of the shape {samples.shape}."
        )
    return Recording(samples, rate, get_array_format(samples, rate) if is_written else None)


def _fit_levels(
    context: QuantizationContext,
    recording: Recording,
    values: np.ndarray,
    counts: np.ndarray,
    max_levels: int,
) -> np.ndarray:
    if len(values) <= max_levels:
        return np.sort(values)
    centers = context.fit_codebook(values.astype(np.float64)[:, None], counts, max_levels, tol=0)
    return np.unique(recording.round_levels(centers[:, 0]))


def _encode_values(
    context: QuantizationContext, values: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    dtype = np.promote_types(values.dtype, "f4")
    codes = np.empty(len(values), get_code_dtype(len(levels)))
    for block in iter_block_slices(len(values)):
        operands = (
            operand.astype(dtype, copy=False)[:, None] for operand in (values[block], levels)
        )
        codes[block] = context.encode_rows(*operands)
    return codes


def _compute_snr(
    values: np.ndarray, levels: np.ndarray, codes: np.ndarray, counts: Any = None
) -> float:
    zero_level = 128 if values.dtype == np.uint8 else 0
    scale = max(abs(float(values.min())), abs(float(values.max()))) or 1.0
    signal = []
    noise = []
    for block in iter_block_slices(len(values)):
        block_values = values[block].astype(np.float64)
        weights = 1 if counts is None else counts[block]
        signal.append((np.square((block_values - zero_level) / scale) * weights).sum())
        noise.append(
            (np.square((block_values - levels.take(codes[block])) / scale) * weights).sum()
        )
    return to_decibels(math.fsum(signal), math.fsum(noise))


def _quantize_unique_values(
    context: QuantizationContext, recording: Recording, max_levels: int
) -> tuple[np.ndarray, np.ndarray, float]:
    unique_rows, counts, inverse = context.find_unique_values(recording.samples.reshape(-1, 1))
    values = unique_rows[:, 0]
    levels = _fit_levels(context, recording, values, counts, max_levels)
    codes = _encode_values(context, values, levels)
    return (
        levels,
        context.expand_duplicates(codes, inverse),
        _compute_snr(values, levels, codes, counts),
    )


def _quantize_binned_values(
    context: QuantizationContext, recording: Recording, max_levels: int
) -> tuple[np.ndarray, np.ndarray, float]:
    values = recording.samples.reshape(-1)
    levels = _fit_levels(
        context,
        recording,
        *_compute_histogram(context, values, max(_MIN_BINS, _BINS_PER_LEVEL * max_levels)),
        max_levels,
    )
    levels = levels.astype(values.dtype)
    codes = _encode_values(context, values, levels)
    return levels, codes, _compute_snr(values, levels, codes)


def _compute_histogram(
    context: QuantizationContext, values: np.ndarray, bin_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return unique values and counts, or if too many, the medians and counts of bins.

    The bins are bounded in both width and sample count.
    """
    backend = context.backend
    xp = context.backend.xp
    sorted_values = xp.sort(backend.to_device(values))
    min_value = float(sorted_values[0])
    max_value = float(sorted_values[-1])
    if not math.isfinite(max_value - min_value):
        raise ValueError("The audio contains NaN or infinity: replace those samples.")
    is_boundary = xp.ones(len(sorted_values) + 1, bool)
    is_boundary[1:-1] = sorted_values[1:] != sorted_values[:-1]
    if int(xp.count_nonzero(is_boundary)) <= 2 * bin_count:
        offsets = xp.flatnonzero(is_boundary)
    else:
        uniform_edges = backend.to_device(
            np.linspace(min_value, max_value, bin_count).astype(sorted_values.dtype)
        )
        edges = xp.concatenate([uniform_edges, sorted_values[:: len(sorted_values) // bin_count]])
        offsets = xp.unique(
            xp.concatenate([xp.searchsorted(sorted_values, edges), xp.full(1, len(values))])
        )
    medians = sorted_values.take((offsets[:-1] + offsets[1:]) // 2)
    return backend.to_host(medians), np.diff(backend.to_host(offsets))
