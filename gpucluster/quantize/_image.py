"""Color quantization of images."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from ..files import FilePath
from ._image_files import DecodedImage, decode_image, read_image, write_png
from ._jobs import (
    Sizes,
    as_numeric_array,
    check_count,
    check_output,
    is_path,
    open_context,
    to_decibels,
)
from ._palette import ColorHistogram, choose_palette
from ._unique_values import look_up_values


@dataclass(frozen=True, eq=False)
class QuantizedImage:
    """The result of `quantize_image`.

    Attributes
    ----------
    image : NumPy array
        `palette[codes]`, with the shape and dtype of the input pixels.
    palette : NumPy array of shape (colors, channels), or (colors,) for a plain gray image
        The quantized colors.
    codes : NumPy array of shape (height, width)
        The palette index of each pixel, in the smallest sufficient unsigned dtype.
    psnr : float
        The peak signal-to-noise ratio in decibels; infinite if the quantization is lossless. With
        transparency, it is computed over alpha and the premultiplied colors.
    sizes : Sizes
        The byte counts before and after quantization.
    device : str
        The device that ran the quantization.
    """

    palette: np.ndarray = field(repr=False)
    codes: np.ndarray = field(repr=False)
    psnr: float
    sizes: Sizes
    device: str

    @cached_property
    def image(self) -> np.ndarray:
        """The decoded pixels, computed on first access."""
        return look_up_values(np, self.palette, self.codes)


def quantize_image(
    image: Any,
    n_colors: int = 256,
    output: FilePath | None = None,
    *,
    exact_alpha: bool = False,
    random_state: Any = 0,
    verbose: int = 0,
    device: str | None = None,
) -> QuantizedImage:
    """Replace each pixel with the nearest of at most `n_colors` colors, fitted by k-means.

    Parameters
    ----------
    image : path, Pillow image or array
        The EXIF orientation of files and Pillow images is applied. An array has the shape (height,
        width), or a third axis of gray, gray and alpha, RGB or RGBA. It holds uint8, uint16, or
        floats from 0 to 1.
    n_colors : int, default=256
        The maximum palette size. Each combination of a color and an alpha value counts as one
        entry.
    output : path, default=None
        A PNG file to write; it is indexed if there are at most 256 colors. 16-bit gray stays
        16-bit; other colors are then restricted to 8 bits per channel.
    exact_alpha : bool, default=False
        Fully opaque and fully transparent pixels always keep their alpha, while intermediate values
        are quantized with the colors. `True` preserves those too, and `n_colors` then counts colors
        without their alpha.
    random_state : int, RandomState or None, default=0
        Seeds the k-means initialization.
    verbose, device
        As in `KMeans`.

    Returns
    -------
    result : QuantizedImage
        The palette, the codes and the peak signal-to-noise ratio.

    Examples
    --------
    >>> quantize_image(np.array([[0, 2], [250, 252]], np.uint8), 2).image
    array([[  1,   1],
           [251, 251]], dtype=uint8)
    """
    max_colors = check_count("n_colors", n_colors)
    check_output(output, ".png", getattr(image, "filename", None) or image)
    if is_path(image):
        decoded = read_image(image)
    else:
        decoded = decode_image(image) if isinstance(image, Image.Image) else DecodedImage(image, {})
    pixels, peak = _validate_pixels(decoded.pixels)
    rows = pixels.reshape(pixels.shape[0] * pixels.shape[1], -1)
    is_16bit_gray = pixels.dtype == np.uint16 and rows.shape[1] == 1
    step = (
        peak / 255 if output is not None and not is_16bit_gray else float(pixels.dtype.kind == "u")
    )

    def round_values(values: np.ndarray) -> np.ndarray:
        values = np.rint(values / step) * step if step else values
        return values.astype(pixels.dtype).astype(np.float64)

    with open_context(rows, max_colors, device, random_state, verbose) as context:
        unique_rows, counts, inverse = context.find_unique_values(rows)
        values = unique_rows.astype(np.promote_types(unique_rows.dtype, np.float32), copy=False)
        colors = ColorHistogram(values, counts, peak, round_values)
        entries, entry_indices = choose_palette(context, colors, max_colors, exact_alpha)
        codes = context.expand_duplicates(entry_indices, inverse).reshape(pixels.shape[:2])
    palette = entries.astype(pixels.dtype)
    if output is not None:
        stored = palette if is_16bit_gray else np.rint(entries * (255 / peak)).astype(np.uint8)
        write_png(output, stored, codes, decoded.info)
    return QuantizedImage(
        palette.reshape(-1, *pixels.shape[2:]),
        codes,
        to_decibels(peak * peak, colors.compute_mse(entries, entry_indices)),
        Sizes.from_counts(codes.size, len(palette), rows[0].nbytes, image, output),
        context.backend.name,
    )


def _validate_pixels(image: Any) -> tuple[np.ndarray, float]:
    """Return the pixels as uint8, uint16, float32 or float64, and the value of white."""
    pixels = as_numeric_array(image, "image")
    if pixels.ndim != 2 and (pixels.ndim != 3 or pixels.shape[2] > 4):
        raise ValueError(
            "image must have the shape (height, width), or (height, width, channels) with up to 4 "
            f"channels; got {pixels.shape}."
        )
    if pixels.dtype in (np.uint8, np.uint16):
        return pixels, float(np.iinfo(pixels.dtype).max)
    if pixels.dtype.kind == "b":
        return pixels * np.uint8(255), 255.0
    peak = 1.0 if pixels.dtype.kind == "f" else 255.0
    min_value = pixels.min()
    max_value = pixels.max()
    if not 0 <= min_value <= max_value <= peak:
        raise ValueError(
            f"An image of {pixels.dtype} must have values from 0 to {peak:g}; got {min_value} to "
            f"{max_value}. Scale it, or convert it to uint8 or uint16."
        )
    dtype = np.uint8 if peak > 1 else np.float64 if pixels.itemsize > 4 else np.float32
    return pixels.astype(dtype, copy=False), peak
