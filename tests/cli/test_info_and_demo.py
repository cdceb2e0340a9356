"""`gpucluster info` and `gpucluster demo`."""

import numpy as np
import pytest

from gpucluster.cli import main


def test_info_prints_device(device, capsys):
    assert main(["info"]) == 0
    assert f"device: {'cpu' if device == 'cpu' else 'cuda:'}" in capsys.readouterr().out


@pytest.mark.large
def test_demo(capsys):
    pytest.importorskip("PIL")
    assert main(["demo", "-k", "1"]) == 0
    from sklearn.datasets import load_sample_images

    lines = dict(line.split(":", 1) for line in capsys.readouterr().out.splitlines())
    pixels = np.reshape(load_sample_images().images, (-1, 3))
    assert {"data", "device", "time"} <= set(lines)
    assert float(lines["inertia"]) == pytest.approx(len(pixels) * pixels.var(axis=0).sum(), 1e-5)
