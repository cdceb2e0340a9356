"""`quantize_image`, verified against the files that it writes."""

import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms, ImageOps, PngImagePlugin
from scipy.spatial.distance import cdist
from sklearn.datasets import load_sample_image

from gpucluster import quantize_image

PHOTO = load_sample_image("flower.jpg")[::4, ::4]
SMALL = PHOTO[::4, ::4]
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
cpu_only = pytest.mark.cpu_only


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.png"


def compute_psnr(first, second, peak=255):
    return 10 * np.log10(peak**2 / np.square(np.asarray(first, float) - second).mean())


def load_image(path):
    with Image.open(path) as image:
        image.load()
        return image


def read_pixels(path, mode):
    return np.asarray(load_image(path).convert(mode))


def count_colors(pixels):
    return len(np.unique(pixels.reshape(-1, pixels.shape[-1]), axis=0))


def add_alpha(pixels, levels=256):
    """Append an alpha ramp with `levels` values, from 0 on the left to 255 on the right."""
    ramp = np.rint(np.linspace(-0.5, 1.5, pixels.shape[1]).clip(0, 1) * (levels - 1))
    alpha = np.broadcast_to(np.rint(ramp * 255 / (levels - 1)), pixels.shape[:2])
    return np.dstack([pixels, alpha]).astype(np.uint8)


def premultiply_alpha(pixels):
    return np.dstack([pixels[..., :-1] * (pixels[..., -1:] / 255), pixels[..., -1]])


@pytest.mark.parametrize("n_colors, bits", [(1, 1), (2, 1), (16, 4), (256, 8)])
def test_palette_png_matches_reported_statistics(n_colors, bits, tmp_path, output_path):
    Image.fromarray(SMALL).save(source := tmp_path / "in.bmp")
    result = quantize_image(source, n_colors, output_path)
    assert output_path.read_bytes()[24:26] == bytes([bits, 3])  # bit depth and color type
    assert_array_equal(read_pixels(output_path, "RGB"), result.image, strict=True)
    assert (
        count_colors(result.image)
        == len(result.palette)
        == len(load_image(output_path).getpalette()) // 3
        == n_colors
    )
    min_distances = cdist(SMALL.reshape(-1, 3), result.palette, "sqeuclidean").min(axis=1)
    assert_array_equal(
        np.square(result.image - SMALL.astype(int)).sum(axis=2).ravel(), min_distances
    )
    assert_allclose(result.psnr, compute_psnr(SMALL, result.image), 1e-12)
    coded_bytes = result.codes.size * bits * (n_colors > 1) // 8 + 3 * n_colors
    assert result.sizes == (
        SMALL.size,
        coded_bytes,
        source.stat().st_size,
        output_path.stat().st_size,
    )
    assert_array_equal(quantize_image(SMALL, n_colors, device="cpu").image, result.image)


@cpu_only
@pytest.mark.parametrize("n_colors", [16, 256])
def test_psnr_exceeds_pillow(n_colors):
    image = Image.fromarray(PHOTO)
    actual_psnr = quantize_image(PHOTO, n_colors).psnr
    for method in Image.Quantize.MEDIANCUT, Image.Quantize.MAXCOVERAGE, Image.Quantize.FASTOCTREE:
        assert (
            actual_psnr > compute_psnr(PHOTO, image.quantize(n_colors, method).convert("RGB")) + 0.5
        )


@cpu_only
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA"])
def test_few_colors_are_lossless(mode, tmp_path, output_path):
    pixels = add_alpha(SMALL // 128 * 200, 3)
    pixels[pixels[..., 3] == 0] = 0
    Image.fromarray(pixels).convert(mode).save(source := tmp_path / "in.png")
    assert quantize_image(source, 64, output_path).psnr == np.inf
    assert load_image(output_path).mode == "P"
    assert_array_equal(read_pixels(output_path, "RGBA"), read_pixels(source, "RGBA"))


@pytest.mark.parametrize(
    "n_colors, levels", [(3, 256), (16, 256), (256, 256), (256, 2), (16, 4), (300, 9)]
)
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_opaque_and_transparent_pixels_keep_alpha(mode, n_colors, levels, output_path):
    image = Image.fromarray(add_alpha(SMALL, levels)).convert(mode)
    original = np.asarray(image)
    result = quantize_image(image, n_colors, output_path)
    quantized = read_pixels(output_path, mode)
    assert_array_equal(quantized, result.image)
    assert count_colors(quantized) <= n_colors and (load_image(output_path).mode == "P") == (
        count_colors(quantized) <= 256
    )
    for alpha in 0, 255:
        assert_array_equal(quantized[..., -1] == alpha, original[..., -1] == alpha)
    if levels < 256:
        assert_array_equal(quantized[..., -1], original[..., -1])
    if result.psnr < np.inf:
        assert_allclose(
            result.psnr, compute_psnr(premultiply_alpha(original), premultiply_alpha(quantized))
        )
    assert result.psnr > {3: 15, 16: 23}.get(n_colors, 40)


@cpu_only
def test_colors_of_transparent_pixels_use_no_palette_entries():
    pixels = add_alpha(SMALL, 2)
    noisy = pixels.copy()
    is_transparent = pixels[..., 3] == 0
    noisy[is_transparent, :3] = np.random.default_rng(0).integers(0, 256, (is_transparent.sum(), 3))
    expected = quantize_image(pixels[~is_transparent][None, :, :3], 7).image[0]
    assert_array_equal(quantize_image(noisy, 8).image[~is_transparent, :3], expected)
    assert quantize_image(noisy * np.uint8([1, 1, 1, 0]), 1).psnr == np.inf
    with pytest.raises(ValueError, match="at least 3 colors"):
        quantize_image(add_alpha(SMALL), 2)


@pytest.mark.parametrize("n_colors, mode", [(4, "P"), (128, "RGBA")])
def test_exact_alpha_keeps_alpha_channel(n_colors, mode, output_path):
    original = add_alpha(SMALL)
    quantize_image(original, n_colors, output_path, exact_alpha=True)
    quantized = read_pixels(output_path, "RGBA")
    assert_array_equal(quantized[..., 3], original[..., 3])
    assert (load_image(output_path).mode, count_colors(quantized[..., :3])) == (mode, n_colors)


@cpu_only
@pytest.mark.parametrize("dtype, shape", [("u1", (2, 2)), ("u2", (2, 2)), ("u1", (2, 2, 3))])
def test_color_key_becomes_alpha(dtype, shape, tmp_path, output_path):
    pixels = np.arange(np.prod(shape), dtype=dtype).reshape(shape)
    key = (0, 1, 2) if len(shape) == 3 else 0
    Image.fromarray(pixels).save(source := tmp_path / "in.png", transparency=key)
    quantize_image(source, 2, output_path)
    assert_array_equal(read_pixels(output_path, "RGBA")[..., 3], [[0, 255], [255, 255]])


@cpu_only
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(suffix, orientation, tmp_path, output_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(SMALL).save(source := tmp_path / f"in.{suffix}", exif=exif, quality=95)
    upright = SMALL.swapaxes(0, 1) if orientation > 4 else SMALL
    upright = np.flip(upright, [(), 1, (0, 1), 0][(orientation - 1) % 4])
    with Image.open(source) as image:
        for input_image in source, image:
            quantize_image(input_image, 64, output_path)
            displayed = ImageOps.exif_transpose(load_image(output_path)).convert("RGB")
            assert compute_psnr(upright, displayed) > 23


@cpu_only
def test_16_bit_gray_keeps_bit_depth(tmp_path, output_path):
    dark = SMALL.sum(axis=2, dtype=np.uint16)
    for name, dtype in ("in.png", "<u2"), ("in.tif", ">u2"), ("in.pgm", "<u2"):
        Image.fromarray(dark.astype(dtype)).save(tmp_path / name)
        result = quantize_image(tmp_path / name, 16, output_path)
        assert_array_equal(np.asarray(load_image(output_path)), result.image)
        assert len(np.unique(result.image)) == 16
        assert_allclose(result.psnr, compute_psnr(dark, result.image, 65_535))


@pytest.mark.parametrize("dtype, peak", [("u2", 65_535), ("f4", 1), ("f8", 1), ("i8", 255)])
def test_non_uint8_arrays_keep_scale_and_match_file(dtype, peak, output_path):
    pixels = (SMALL * (0.99 * peak / 255)).astype(dtype)
    in_memory = quantize_image(pixels, 8)
    written = quantize_image(pixels, 8, output_path)
    assert in_memory.image.dtype == written.image.dtype == (dtype if peak != 255 else "u1")
    assert_allclose(read_pixels(output_path, "RGB") * (peak / 255), written.image, 1e-6)
    for result in in_memory, written:
        assert_allclose(result.psnr, compute_psnr(pixels, result.image, peak), 1e-6)
        assert result.psnr > 25


def make_icc_profile(space, connection, tag, content):
    """Return a minimal ICC profile with one tag."""
    header = struct.pack(">I4xI", 144 + len(content), 0x02100000) + b"scnr" + space + connection
    header = (header + bytes(12) + b"acsp").ljust(128, b"\0")
    return header + struct.pack(">I4sII", 1, tag, 144, len(content)) + content


@cpu_only
def test_rgb_profile_and_png_color_chunks_are_kept(tmp_path, output_path):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", 55_555))
    chunks.add(b"cHRM", struct.pack(">8I", *range(30_001, 30_009)))
    source = tmp_path / "in.png"
    image = Image.fromarray(SMALL)
    image.save(source, icc_profile=SRGB, pnginfo=chunks, dpi=(300, 150))
    for n_colors in 8, 300:
        quantize_image(source, n_colors, output_path)
        assert load_image(output_path).info == load_image(source).info


@cpu_only
def test_gray_profile_is_applied(tmp_path, output_path):
    linear_profile = make_icc_profile(b"GRAY", b"XYZ ", b"kTRC", b"curv" + bytes(8))
    source = tmp_path / "in.png"
    pixels = np.uint8([[[0, 255], [128, 255], [255, 77]]])
    Image.fromarray(pixels).save(source, icc_profile=linear_profile)
    quantize_image(source, 4, output_path)
    assert "icc_profile" not in load_image(output_path).info
    assert_allclose(read_pixels(output_path, "LA"), [[[0, 255], [188, 255], [255, 77]]], atol=1)


@cpu_only
def test_cmyk_profile_is_applied(tmp_path, output_path):
    ramp = bytes(range(256))
    matrix = struct.pack(">9i", *(65_536 * np.eye(3, dtype=int).ravel()))
    grid = bytes([255, 128, 128, 0, 128, 128] * 8)  # only the K channel affects the color
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + matrix + 4 * ramp + grid + 3 * ramp
    cmyk_profile = make_icc_profile(b"CMYK", b"Lab ", b"A2B0", table)
    cyan = Image.new("CMYK", (2, 2), (255, 0, 0, 0))
    source = tmp_path / "in.tif"
    for icc, red in (cmyk_profile, 255), (cmyk_profile[:100], 0), (None, 0):
        cyan.save(source, icc_profile=icc)
        assert_allclose(quantize_image(source, 4, output_path).palette, [[red, 255, 255]], atol=1)
        assert "icc_profile" not in load_image(output_path).info


@cpu_only
@pytest.mark.parametrize("suffix", ["gif", "png", "tif", "webp", "mpo"])
def test_multiple_frames_raise_except_mpo_preview(suffix, tmp_path, output_path):
    first = Image.fromarray(SMALL)
    second = Image.fromarray(255 - SMALL)
    first.save(source := tmp_path / f"in.{suffix}", save_all=True, append_images=[second])
    if suffix == "mpo":
        assert compute_psnr(SMALL, quantize_image(source, 64).image) > 20
    else:
        with Image.open(source) as image:
            for input_image in source, image:
                with pytest.raises(ValueError, match="has 2 frames"):
                    quantize_image(input_image, 4, output_path)
            assert len(quantize_image(image.copy(), 4).palette) == 4


@cpu_only
def test_invalid_files_raise_and_write_nothing(tmp_path, output_path, monkeypatch):
    Image.fromarray(SMALL).save(source := tmp_path / "in.png")
    original_bytes = source.read_bytes()
    (link := tmp_path / "link.png").hardlink_to(source)
    with Image.open(source) as image:
        for input_image, target in (source, source), (str(source), link), (image, source):
            with pytest.raises(ValueError, match="is the input"):
                quantize_image(input_image, 4, target)
    assert source.read_bytes() == original_bytes
    with pytest.raises(ValueError, match=r"must be a \.png"):
        quantize_image(source, 4, tmp_path / "out.jpg")
    with pytest.raises(FileNotFoundError, match="its directory does not exist"):
        quantize_image(source, 4, tmp_path / "none" / "out.png")
    for content, message in (original_bytes[:900], "is damaged"), (b"", "not an image"):
        source.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            quantize_image(source, 4, output_path)
    source.write_bytes(original_bytes)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(ValueError, match="too large"):
        quantize_image(source, 4, output_path)
    assert sorted(tmp_path.iterdir()) == [source, link]


@cpu_only
@pytest.mark.parametrize(
    "image, n_colors, message",
    [
        (SMALL, 0, "n_colors must be a positive integer"),
        (SMALL, 2.5, "n_colors"),
        (SMALL[:0], 2, "empty"),
        (SMALL.T, 2, "up to 4 channels"),
        (SMALL * 1.0, 2, "from 0 to 1"),
        (SMALL * np.nan, 2, "got nan"),
        (SMALL - np.int16(1), 2, "from 0 to 255"),
        (None, 2, "a path or an array"),
    ],
)
def test_invalid_arrays_raise(image, n_colors, message):
    with pytest.raises(ValueError, match=message):
        quantize_image(image, n_colors)


def write_gray_tiff(path, pixel_bytes, width, bit_count, photometric, sample_format=1):
    """Write one uncompressed row. Pillow cannot write 12-bit, or WhiteIsZero above 8 bits."""
    tags = {256: width, 257: 1, 258: bit_count, 259: 1, 262: photometric, 273: 8}
    tags |= {279: len(pixel_bytes), 339: sample_format}
    entries = b"".join(struct.pack("<HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 8 + len(pixel_bytes))
    path.write_bytes(header + pixel_bytes + struct.pack("<H", len(tags)) + entries + bytes(4))


@cpu_only
@pytest.mark.parametrize(
    "pixel_bytes, encoding",
    [
        (bytes([255, 204, 85, 0]), (8, 0)),
        (bytes.fromhex("000333aaafff"), (12, 1)),
        (struct.pack("<4H", 0, 0x3333, 0xAAAA, 0xFFFF), (16, 1)),
        (struct.pack("<4H", 0xFFFF, 0xCCCC, 0x5555, 0), (16, 0)),
        (struct.pack("<4f", 1, 4 / 5, 1 / 3, 0), (32, 0, 3)),
    ],
    ids=["8-bit WhiteIsZero", "12-bit", "16-bit", "16-bit WhiteIsZero", "float WhiteIsZero"],
)
def test_gray_tiff_keeps_brightness(pixel_bytes, encoding, tmp_path, output_path):
    source = tmp_path / "in.tif"
    write_gray_tiff(source, pixel_bytes, 4, *encoding)
    for input_image in source, load_image(source):
        quantize_image(input_image, 4, output_path)
        image = load_image(output_path)
        actual = (
            read_pixels(output_path, "L") / 255 if image.mode == "P" else np.asarray(image) / 65_535
        )
        assert_allclose(actual, [[0, 1 / 5, 2 / 3, 1]])
