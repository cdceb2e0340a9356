"""`quantize_audio`, verified against the files that it writes."""

import struct

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import wavfile

from gpucluster import quantize_audio
from gpucluster.quantize import _audio_files

cpu_only = pytest.mark.cpu_only


def make_noise(n_frames=700, channels=2):
    return np.random.default_rng(0).normal(0, 0.2, (n_frames, channels)).clip(-0.99, 0.99)


def compute_snr(signal, result):
    return 10 * np.log10(np.square(signal).sum() / np.square(signal - result).sum())


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.wav"


@pytest.mark.parametrize(
    "container, subtype, channels",
    [
        ("WAV", "PCM_U8", 1),
        ("WAV", "PCM_16", 2),
        ("WAVEX", "PCM_24", 6),
        ("RF64", "PCM_32", 1),
        ("WAV", "FLOAT", 2),
        ("WAV", "DOUBLE", 1),
        ("WAV", "ULAW", 1),
        ("WAV", "ALAW", 2),
    ],
)
def test_wav_keeps_format(container, subtype, channels, tmp_path, output_path):
    source = tmp_path / "in.wav"
    with soundfile.SoundFile(
        source, "w", 22_050, channels, subtype, format=container
    ) as audio_file:
        audio_file.title = "Größe"
        audio_file.write(make_noise(channels=channels))
    result = quantize_audio(source, 15, output_path)
    original = soundfile.read(source)[0]
    with soundfile.SoundFile(output_path) as audio_file:
        assert (audio_file.format, audio_file.subtype, audio_file.title) == (
            container,
            subtype,
            "Größe",
        )
        assert audio_file.samplerate == result.rate == 22_050
        quantized = audio_file.read()
    assert (
        quantized.shape == original.shape and len(np.unique(quantized)) == len(result.levels) == 15
    )
    assert_array_equal(
        soundfile.read(output_path, dtype=result.samples.dtype.name)[0], result.samples
    )
    distances = np.abs(original[..., None] - np.unique(quantized))
    assert_array_equal(result.codes, distances.argmin(axis=-1).astype(np.uint8), strict=True)
    assert_allclose(result.snr, compute_snr(original, quantized), 1e-9)
    assert 0 < source.stat().st_size - result.sizes.raw < 200
    assert result.sizes[2:] == (source.stat().st_size, output_path.stat().st_size)


@cpu_only
@pytest.mark.parametrize(
    "name, subtype, expected_subtype",
    [("a.flac", "PCM_24", "PCM_24"), ("a.wav", "GSM610", "PCM_16"), ("a.ogg", "VORBIS", "FLOAT")],
)
def test_other_formats_are_written_as_wav(name, subtype, expected_subtype, tmp_path, output_path):
    soundfile.write(tmp_path / name, make_noise(channels=1), 8000, subtype)
    quantize_audio(tmp_path / name, 8, output_path)
    assert soundfile.info(output_path).subtype == expected_subtype
    assert len(np.unique(soundfile.read(output_path)[0])) == 8


@cpu_only
@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "f4", "f8"])
def test_array_is_written_in_input_dtype(dtype, output_path):
    zero_level, scale = {"u1": (128, 2**7), "i2": (0, 2**15), "i4": (0, 2**31)}.get(dtype, (0, 1))
    samples = (make_noise() * scale + zero_level).astype(dtype)
    result = quantize_audio(samples, 4, output_path, rate=8000)
    with pytest.warns(wavfile.WavFileWarning) if "f" in dtype else np.errstate():
        rate, written = wavfile.read(output_path)
    assert rate == 8000
    assert_array_equal(written, result.samples, strict=True)
    assert_allclose(
        result.snr,
        compute_snr(samples.astype(float) - zero_level, written - float(zero_level)),
        1e-6,
    )
    assert result.sizes.coded == samples.size // 4 + 4 * samples.itemsize


@pytest.mark.large
@pytest.mark.parametrize("dtype, scale, offset", [("i2", 3e4, 0), ("f4", 1, 0), ("f8", 1e-3, 1e3)])
def test_gaussian_levels_match_lloyd_max_optimum(dtype, scale, offset):
    samples = (make_noise(100_000) * scale + offset).astype(dtype)
    result = quantize_audio(samples, 8)
    positive = np.array([0.2451, 0.7560, 1.3440, 2.1520])
    assert_allclose(
        (result.levels - offset) / (0.2 * scale), [*-positive[::-1], *positive], atol=0.04
    )
    assert_allclose(
        compute_snr(samples - float(offset), result.samples - float(offset)), 14.62, atol=0.05
    )


def test_outlier_in_binned_samples_takes_one_level():
    samples = make_noise(70_000, 1).astype(np.float32)
    samples[5] = 1e6
    result = quantize_audio(samples, 3)
    assert_allclose(result.levels, [-0.16, 0.16, 1e6], atol=0.01)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("samples", [np.zeros(5), np.int16([[3, -3]]), [1, 2, 2**40]])
def test_few_distinct_values_are_lossless(samples):
    result = quantize_audio(samples, 3)
    assert result.snr == np.inf
    assert_array_equal(result.samples, samples, strict=True)


@cpu_only
def test_invalid_input_raises_and_writes_nothing(tmp_path, output_path):
    (text := tmp_path / "text.wav").write_text("no sound")
    soundfile.write(empty := tmp_path / "empty.wav", np.zeros(0), 8000)
    for audio, options, message in [
        (text, {}, "cannot be read as sound"),
        (empty, {}, "empty"),
        (empty, {"rate": 100}, "the file's is 8000"),
        (empty, {"output": empty}, "is the input"),
        (make_noise(), {}, "pass its rate"),
        (make_noise(), {"rate": 0}, "rate must be"),
        (make_noise(), {"rate": 1, "n_levels": 0}, "n_levels must be"),
        (make_noise(2000).T, {"rate": 1}, r"\(frames, channels\)"),
        (make_noise()[None], {"rate": 1}, r"\(frames, channels\)"),
        ([1, 2], {"rate": 1}, "got int64"),
        ([0.0, np.nan], {"rate": 1}, "NaN or infinity"),
        ([0.0, -np.inf], {"rate": 1}, "NaN or infinity"),
    ]:
        with pytest.raises(ValueError, match=message):
            quantize_audio(audio, **{"output": output_path, **options})
    with pytest.raises(FileNotFoundError):
        quantize_audio(tmp_path / "missing.wav")
    assert sorted(tmp_path.iterdir()) == [empty, text]


@cpu_only
@pytest.mark.parametrize("declared_frames", [0, 2**35])
@pytest.mark.parametrize("channels", [1, 2])
def test_flac_with_wrong_declared_length_is_read_completely(
    declared_frames, channels, tmp_path, monkeypatch
):
    """An encoder that writes to a pipe declares 0 frames."""
    monkeypatch.setattr(_audio_files, "_SAMPLES_PER_BLOCK", 1000)
    source = tmp_path / "in.flac"
    soundfile.write(source, make_noise(5000, channels).round(1), 8000)
    expected = soundfile.read(source, dtype="int16")[0]
    data = bytearray(source.read_bytes())
    fields = int.from_bytes(data[18:26]) >> 36 << 36  # STREAMINFO's low 36 bits count the frames
    data[18:26] = (fields | declared_frames).to_bytes(8)
    source.write_bytes(data)
    assert_array_equal(quantize_audio(source).samples, expected, strict=True)


def get_channel_mask_offset(wav_bytes):
    return wav_bytes.index(b"fmt ") + 28


def read_channel_mask(path):
    data = path.read_bytes()
    return struct.unpack_from("<I", data, get_channel_mask_offset(data))[0]


@cpu_only
@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
@pytest.mark.parametrize(
    "expected_order, expected_mask",
    [
        ([0, 2, 1], 0x7),
        ([0, 1, 2, 3], 0x33),
        ([0, 2, 1, 3, 4], 0x37),
        ([0, 2, 1, 5, 3, 4], 0x3F),
        ([0, 2, 1, 6, 5, 3, 4], 0x70F),
        ([0, 2, 1, 7, 5, 6, 3, 4], 0x63F),
    ],
)
def test_ogg_surround_channels_are_reordered(
    subtype, expected_order, expected_mask, tmp_path, output_path
):
    source = tmp_path / "in.ogg"
    cycle_counts = np.arange(1, len(expected_order) + 1) + 4  # identify the channels
    tones = 0.3 * np.sin(2 * np.pi * cycle_counts * np.arange(4800)[:, None] / 4800)
    soundfile.write(source, tones, 48_000, subtype)
    result = quantize_audio(source, 16, output_path)
    for samples in result.samples, soundfile.read(output_path)[0]:
        peaks = np.abs(np.fft.rfft(samples, axis=0)).argmax(axis=0)
        assert_array_equal(peaks, cycle_counts[expected_order])
    assert read_channel_mask(output_path) == expected_mask


@cpu_only
@pytest.mark.parametrize("mask", [0x107, 0xF, 0x603])
def test_wav_keeps_channel_mask(mask, tmp_path, output_path):
    source = tmp_path / "in.wav"
    soundfile.write(source, make_noise(channels=4).round(1), 8000, format="WAVEX")
    data = bytearray(source.read_bytes())
    struct.pack_into("<I", data, get_channel_mask_offset(data), mask)
    source.write_bytes(data)
    quantize_audio(source, 256, output_path)
    assert read_channel_mask(output_path) == mask
    assert_array_equal(soundfile.read(output_path)[0], soundfile.read(source)[0])
