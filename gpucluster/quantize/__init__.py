"""Vector quantization of rows, images and audio."""

from ._audio import QuantizedAudio, quantize_audio
from ._image import QuantizedImage, quantize_image
from ._jobs import Sizes
from ._quantizer import VectorQuantizer

__all__ = [
    "QuantizedAudio",
    "QuantizedImage",
    "Sizes",
    "VectorQuantizer",
    "quantize_audio",
    "quantize_image",
]
