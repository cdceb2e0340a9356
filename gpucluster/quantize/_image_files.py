"""Read images in any format that Pillow supports, and write PNG."""

import io
import os
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from ..files import FilePath, write_atomically
from ._unique_values import look_up_values

_PALETTE_ENTRIES = 256
_SINGLE_FRAME_FORMATS = "MPO", "PSD"  # their further frames are previews, depth maps or layers
_GRAY = b"GRAY"
_RGB = b"RGB "
_CMYK = b"CMYK"
_WHITE_IS_ZERO = 0  # a TIFF's photometric interpretation
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation. `exif_transpose` also rewrites other tags, and fails on malformed ones."""


class DecodedImage(NamedTuple):
    pixels: np.ndarray  # oriented (h, w) or (h, w, channels); the last of 2 or 4 is alpha
    info: dict[str, Any]  # display metadata, with Pillow's keys


def read_image(path: FilePath) -> DecodedImage:
    with open(path, "rb") as file:
        try:
            image = Image.open(file)
            _count_frames(image)  # reads every frame, so corrupt ones raise here
            image.load()
        except Image.UnidentifiedImageError:
            raise ValueError(f"{os.fspath(path)} is not an image that Pillow can read.") from None
        except Image.DecompressionBombError as error:
            raise ValueError(f"{os.fspath(path)} is too large: {error}") from None
        except (OSError, EOFError, SyntaxError, ValueError) as error:
            raise ValueError(f"{os.fspath(path)} is damaged: {error}.") from None
        return decode_image(image)


def _count_frames(image: Image.Image) -> int:
    return 1 if image.format in _SINGLE_FRAME_FORMATS else getattr(image, "n_frames", 1)


def decode_image(image: Image.Image) -> DecodedImage:
    if (frame_count := _count_frames(image)) > 1:
        raise ValueError(
            f"The image has {frame_count} frames or pages, but only single-frame images can be "
            "quantized. Extract one frame into a separate image."
        )
    image.load()  # applies the orientation of a TIFF
    info: dict[Any, Any] = dict(image.info)
    tiff_tags = getattr(image, "tag_v2", {})
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if orientation in _EXIF_TRANSPOSES:
        image = image.transpose(_EXIF_TRANSPOSES[orientation])
        if orientation > 4 and "dpi" in info:
            info["dpi"] = info["dpi"][::-1]
    if image.mode == "F":
        return DecodedImage(_apply_tiff_tags(np.asarray(image), tiff_tags), info)
    if image.mode.startswith("I"):
        return DecodedImage(_apply_tiff_tags(_decode_16bit_gray(image), tiff_tags), info)
    has_alpha = image.has_transparency_data
    is_gray = image.mode in ("1", "L", "LA", "La")
    mode = ("L" if is_gray else "RGB") + "A" * has_alpha
    # A palette PNG can carry only an RGB profile, so the others are applied.
    if image.mode == "CMYK" and _get_color_space(info) == _CMYK:
        image = _convert_to_srgb(image, info["icc_profile"])
    image = image if image.mode == mode else image.convert(mode)
    if is_gray and _get_color_space(info) == _GRAY:
        ramp = _convert_to_srgb(
            Image.frombytes("L", (256, 1), bytes(range(256))), info.pop("icc_profile")
        )
        image = image.point([*ramp.getchannel("G").tobytes(), *range(256 * has_alpha)])
    return DecodedImage(np.asarray(image), info)


def _decode_16bit_gray(image: Image.Image) -> np.ndarray:
    values = np.asarray(image)
    if values.size and not 0 <= values.min() <= values.max() <= 65_535:
        raise ValueError(f"The image's values, {values.min()} to {values.max()}, exceed 16 bits.")
    if (transparent_value := image.info.get("transparency")) is not None:
        values = np.dstack([values, 65_535 * (values != transparent_value)])
    return values.astype(np.uint16)


def _apply_tiff_tags(values: np.ndarray, tags: Mapping[int, Any]) -> np.ndarray:
    """Map black to 0 and white to the dtype's peak, which Pillow does only up to 8 bits."""
    peak = 1 if values.dtype.kind == "f" else 65_535
    bit_count = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    if bit_count < 16:
        values = np.rint(values * (peak / (2**bit_count - 1))).astype(np.uint16)
    is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    return peak - values if is_inverted else values


def _get_color_space(info: dict[str, Any]) -> bytes:
    """Return the color space signature in the header of the ICC profile."""
    return (info.get("icc_profile") or b"")[16:20]


def _convert_to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    from PIL import ImageCms

    try:
        source = io.BytesIO(profile)
        target = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, source, target, outputMode="RGB") or image
    except ImageCms.PyCMSError:  # viewers ignore a broken profile too
        return image.convert("RGB")


def write_png(path: FilePath, palette: np.ndarray, codes: np.ndarray, info: dict[str, Any]) -> None:
    """`palette` is uint8, or one column of uint16."""
    channels = palette.shape[1]
    options = {"pnginfo": _make_color_chunks(info), "dpi": _get_dpi(info)}
    if palette.dtype == np.uint8 and len(palette) <= _PALETTE_ENTRIES:
        image = Image.fromarray(codes)
        image.putpalette(palette[:, [0, 1, 2] if channels > 2 else [0, 0, 0]].tobytes())
        if channels % 2 == 0 and palette[:, -1].min() < 255:
            options["transparency"] = palette[:, -1].tobytes()
    else:
        image = Image.fromarray(
            look_up_values(np, palette[:, 0] if channels == 1 else palette, codes)
        )
    if _get_color_space(info) == (_RGB if image.mode in ("P", "RGB", "RGBA") else _GRAY):
        options["icc_profile"] = info["icc_profile"]
    with write_atomically(path) as temporary_path:
        image.save(temporary_path, "PNG", **options)


def _get_dpi(info: dict[str, Any]) -> Any:
    dpi = info.get("dpi")
    return dpi if dpi and all(1 < value < 1e7 for value in dpi) else None


def _make_color_chunks(info: dict[str, Any]) -> PngImagePlugin.PngInfo:
    """Rebuild the sRGB, gAMA and cHRM chunks, which Pillow reads but does not write back."""
    chunks = PngImagePlugin.PngInfo()
    if "srgb" in info:
        chunks.add(b"sRGB", bytes([info["srgb"]]))
    for name, key in (b"gAMA", "gamma"), (b"cHRM", "chromaticity"):
        if key in info:
            numbers = [round(100_000 * value) for value in np.ravel(info[key])]
            chunks.add(name, struct.pack(f">{len(numbers)}I", *numbers))
    return chunks
