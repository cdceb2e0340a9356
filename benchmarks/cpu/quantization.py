"""CPU benchmarks of color quantization. A case's rows are the pixels of one image."""

import numpy as np

from benchmarks.harness.model import (
    Call,
    Case,
    Implementation,
    Inputs,
    InvalidOutputError,
    Output,
    SkipCase,
    Suite,
)

PIXEL_COUNTS = {"photo": 500_000, "hubble": 872_000, "retina": 1_990_921}
"""The pixel count of each image dataset."""


def _to_image(inputs: Inputs) -> np.ndarray:
    return np.rint(255 * inputs.X).astype(np.uint8)[None]


def prepare_quantize_image(case: Case, inputs: Inputs) -> Call:
    from gpucluster import quantize_image

    image = _to_image(inputs)

    def run_once() -> Output:
        result = quantize_image(image, case.k, device="cpu")
        return {"palette": result.palette, "codes": result.codes}

    return run_once


def prepare_sklearn_palette(case: Case, inputs: Inputs) -> Call:
    from sklearn.cluster import KMeans

    pixels = _to_image(inputs)[0].astype(np.float32)

    def run_once() -> Output:
        model = KMeans(case.k, random_state=0).fit(pixels)
        return {"palette": np.rint(model.cluster_centers_), "codes": model.labels_}

    return run_once


def prepare_pillow(case: Case, inputs: Inputs) -> Call:
    """`case.call` is Pillow's method. The suffix "+kmeans" refines its palette to convergence."""
    from PIL import Image, features

    image = Image.fromarray(_to_image(inputs))
    name, _, refined = case.call.partition("+")
    if name == "libimagequant" and not features.check(name):
        raise SkipCase("not in this build")

    def run_once() -> Output:
        result = image.quantize(case.k, Image.Quantize[name.upper()], int(bool(refined)))
        return {"palette": np.reshape(result.getpalette(), (-1, 3)), "codes": np.asarray(result)}

    return run_once


def verify_palette(case: Case, inputs: Inputs, output: Output) -> float:
    codes = np.ravel(output["codes"])
    if len(codes) != case.n_samples or len(np.unique(codes)) > case.k:
        raise InvalidOutputError(f"expected {case.n_samples} codes of at most {case.k} colors")
    return float(np.square(output["palette"][codes] - _to_image(inputs)[0].astype(float)).mean())


def _make_cases(calls: list[str], target_speedup: float | None = None) -> list[Case]:
    return [
        Case(name, n_samples, 3, k, call=call, target_speedup=target_speedup)
        for name, n_samples in PIXEL_COUNTS.items()
        for k in (16, 256)
        for call in calls
    ]


SUITES = [
    Suite(
        "palette",
        "Color quantization against k-means on all pixels",
        _make_cases([""], 30),
        [
            Implementation("gpucluster", prepare_quantize_image),
            Implementation("sklearn", prepare_sklearn_palette, "sklearn"),
        ],
        verify_palette,
        cost_tolerance=None,
        max_cost_ratio=1.05,
    ),
    Suite(
        "palette-pillow",
        "Color quantization against Pillow",
        _make_cases(
            ["mediancut", "maxcoverage", "fastoctree", "libimagequant", "maxcoverage+kmeans"]
        ),
        [
            Implementation("gpucluster", prepare_quantize_image),
            Implementation("pillow", prepare_pillow, "PIL"),
        ],
        verify_palette,
        cost_tolerance=None,
        max_cost_ratio=1.0,  # requires a PSNR at least as high
    ),
]
