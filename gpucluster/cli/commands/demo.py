"""`gpucluster demo`."""

import argparse
import time

import numpy as np

from ... import KMeans
from ...backend import check_device
from ...dispatch import select_backend
from ...workloads import estimate_kmeans


def run_command(options: argparse.Namespace) -> None:
    from sklearn.datasets import load_sample_images  # slow to import, and only needed here

    check_device(options.device)
    images = load_sample_images().images
    pixels = np.concatenate([image.reshape(-1, 3) for image in images]).astype(np.float32)
    model = KMeans(options.n_clusters, random_state=0, device=options.device)
    backend = select_backend(options.device, estimate_kmeans(pixels, options.n_clusters))
    print(f"data:     {len(pixels):,} x 3, the pixels of scikit-learn's two sample photographs")
    print(f"device:   {backend.describe_device()}", flush=True)
    seconds = []
    for _ in range(2):
        start_time = time.perf_counter()
        model.fit(pixels)
        seconds.append(time.perf_counter() - start_time)
    print(f"clusters: {options.n_clusters}, in {model.n_iter_} steps")
    print(f"time:     {seconds[1]:.3f} s ({seconds[0]:.1f} s at first, to compile or load kernels)")
    print(f"inertia:  {model.inertia_:.6g}")
