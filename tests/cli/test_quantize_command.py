"""`gpucluster quantize`."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

import gpucluster
from gpucluster.cli import main

pytestmark = pytest.mark.cpu_only

PIXELS = np.random.default_rng(0).integers(0, 256, (30, 40, 4), np.uint8)


@pytest.fixture
def run_quantize(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(PIXELS).save("in.png")
    soundfile.write("in.wav", PIXELS.reshape(-1, 2) / 256, 8000)

    def run_quantize_command(arguments):
        return main(["quantize", *arguments.split()]), *capsys.readouterr()

    return run_quantize_command


def test_quantize_image(run_quantize):
    expected = gpucluster.quantize_image("in.png", 8, "expected.png", random_state=3)
    status, stdout, stderr = run_quantize("in.png -k 8 -o out.PNG --seed 3")
    assert (status, stderr) == (0, "")
    assert Path("out.PNG").read_bytes() == Path("expected.png").read_bytes()
    assert f"PSNR:     {expected.psnr:.2f} dB" in stdout and "image:    40 x 30" in stdout
    assert f"{expected.sizes.input_file:,} -> {expected.sizes.output_file:,} bytes" in stdout
    assert "this file has none" in run_quantize("in.png -k 8 -o out.png --exact-alpha")[1]


def test_quantize_audio(run_quantize):
    report = json.loads(run_quantize("in.wav -k 4 -o out.wav --json")[1])
    assert (report["levels"], report["channels"], report["rate"]) == (4, 2, 8000)
    assert report["snr"] == gpucluster.quantize_audio("in.wav", 4).snr
    assert report["bytes"] == {"raw": 9600, "coded": 1208, "input_file": 9644, "output_file": 9644}
    assert json.loads(run_quantize("out.wav -o again.wav --json")[1])["snr"] is None
    assert "no loss" in run_quantize("out.wav -o again.wav")[1]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("in.png -o ./in.png", "is the input"),
        ("in.wav -o in.wav", "is the input"),
        ("in.png -o out.jpg", "must end in .png"),
        ("in.png -o out.wav", "cannot be read as"),
        ("in.wav -o out.png", "not an image"),
        ("in.wav -o out.wav --exact-alpha", "for images"),
        ("in.png -o out.png -k 0", "-k must be"),
        ("none.png -o out.png", "No such file"),
    ],
)
def test_error_is_one_line_and_leaves_files_unchanged(run_quantize, arguments, message):
    original_files = {path: path.read_bytes() for path in Path().iterdir()}
    status, stdout, stderr = run_quantize(arguments)
    assert (status, stdout, stderr.count("\n")) == (1, "", 1) and message in stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == original_files
