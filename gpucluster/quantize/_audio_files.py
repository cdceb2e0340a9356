"""Read audio in any format that libsndfile supports, and write WAV."""

import io
import os
from typing import Any, NamedTuple

import numpy as np

from ..files import FilePath, write_atomically
from ._speakers import Speaker, get_wav_order, read_speakers, write_speakers
from ._unique_values import iter_block_slices


class SampleFormat(NamedTuple):
    subtype: str  # in a WAV file, under libsndfile's name
    dtype: str  # in memory; narrower integers are left-aligned
    size: int  # bytes in the file


_PCM_U8 = SampleFormat("PCM_U8", "int16", 1)
_PCM_16 = SampleFormat("PCM_16", "int16", 2)
_PCM_24 = SampleFormat("PCM_24", "int32", 3)
_FLOAT = SampleFormat("FLOAT", "float32", 4)
_FORMATS = {
    "PCM_U8": _PCM_U8,
    "PCM_S8": _PCM_U8,
    "PCM_16": _PCM_16,
    "PCM_24": _PCM_24,
    "PCM_32": SampleFormat("PCM_32", "int32", 4),
    "FLOAT": _FLOAT,
    "DOUBLE": SampleFormat("DOUBLE", "float64", 8),
    "ULAW": SampleFormat("ULAW", "int16", 1),
    "ALAW": SampleFormat("ALAW", "int16", 1),
}
"""Other subtypes are compressed and would alter the levels: they map to `_PCM_16` or `_FLOAT`."""

_ARRAY_SUBTYPES = {
    "uint8": "PCM_U8",
    "int16": "PCM_16",
    "int32": "PCM_32",
    "float32": "FLOAT",
    "float64": "DOUBLE",
}
_MAX_CHANNELS = 1024
_MAX_WAV_BYTES = 2**32 - 2**16
_MAX_PREALLOCATED_SAMPLES = 2**31  # a header that claims more may mean "unknown"
_SAMPLES_PER_BLOCK = 2**22


class Recording(NamedTuple):
    samples: np.ndarray  # (frames,) or (frames, channels)
    rate: int | None
    format: SampleFormat | None = None  # `None` for an array that is not written
    container: str = "WAV"
    tags: tuple[tuple[str, str], ...] = ()
    speakers: tuple[Speaker, ...] = ()  # of the channels, where a surround layout is known

    def round_levels(self, levels: np.ndarray) -> np.ndarray:
        """Round `levels` to the nearest values that the dtype and the file format can store."""
        dtype = self.samples.dtype
        subtype = self.format and self.format.subtype
        if dtype.kind == "f":
            return levels.astype(dtype)
        step = 256 if subtype == "PCM_24" or (subtype == "PCM_U8" and dtype != np.uint8) else 1
        levels = (np.rint(levels / step) * step).astype(dtype)
        if subtype not in ("ULAW", "ALAW"):
            return levels
        import soundfile

        soundfile.write(buffer := io.BytesIO(), levels, 8000, subtype, format="WAV")
        return soundfile.read(io.BytesIO(buffer.getvalue()), dtype="int16")[0][: len(levels)]


def read_recording(path: FilePath) -> Recording:
    import soundfile

    class SequentialFile(soundfile.SoundFile):
        def seekable(self) -> bool:
            """Stops soundfile's seek after each read, which fails if the length is unknown."""
            return False

    open(path, "rb").close()  # libsndfile would only report a "system error"
    try:
        with SequentialFile(os.fspath(path)) as audio_file:
            decodes_to_int16 = "ADPCM" in audio_file.subtype or audio_file.subtype.startswith(
                ("GSM", "G72")
            )
            sample_format = _FORMATS.get(
                audio_file.subtype, _PCM_16 if decodes_to_int16 else _FLOAT
            )
            speakers = read_speakers(audio_file)
            container = "WAVEX" if speakers else "WAV"
            container = audio_file.format if audio_file.format in ("WAVEX", "RF64") else container
            tags = tuple(audio_file.copy_metadata().items())
            samples = _read_samples(audio_file, sample_format.dtype)
            if (order := get_wav_order(speakers)) != sorted(order):
                samples = samples.take(order, axis=1)
                speakers = tuple(speakers[channel] for channel in order)
            return Recording(
                samples, audio_file.samplerate, sample_format, container, tags, speakers
            )
    except (soundfile.LibsndfileError, TypeError) as error:  # the latter for a .raw file
        reason = getattr(error, "error_string", "it has no header.")
        raise ValueError(f"{os.fspath(path)} cannot be read as sound: {reason}") from None


def _read_samples(audio_file: Any, dtype: str) -> np.ndarray:
    if audio_file.frames * audio_file.channels <= _MAX_PREALLOCATED_SAMPLES:
        return audio_file.read(audio_file.frames, dtype)
    frames_per_block = _SAMPLES_PER_BLOCK // audio_file.channels
    blocks = [audio_file.read(frames_per_block, dtype)]
    while len(blocks[-1]):
        blocks.append(audio_file.read(frames_per_block, dtype))
    return np.concatenate(blocks)


def get_array_format(samples: np.ndarray, rate: int | None) -> SampleFormat:
    if rate is None:
        raise ValueError("To write an array as WAV, pass its rate in frames per second.")
    if samples.dtype.name not in _ARRAY_SUBTYPES:
        raise ValueError(
            f"WAV output requires one of the dtypes {', '.join(_ARRAY_SUBTYPES)}; got "
            f"{samples.dtype}."
        )
    if samples.ndim == 2 and samples.shape[1] > _MAX_CHANNELS:
        raise ValueError(f"audio must have the shape (frames, channels); got {samples.shape}.")
    return _FORMATS[_ARRAY_SUBTYPES[samples.dtype.name]]


def write_wav(path: FilePath, levels: np.ndarray, codes: np.ndarray, recording: Recording) -> None:
    import soundfile

    assert recording.format is not None
    if levels.dtype == np.uint8:
        levels = (levels.astype(np.int16) - 128) << 8
    container = (
        recording.container if codes.size * recording.format.size <= _MAX_WAV_BYTES else "RF64"
    )
    settings: Any = recording.rate, codes[0].size, recording.format.subtype, None, container
    try:
        with (
            write_atomically(path) as temporary_path,
            soundfile.SoundFile(temporary_path, "w", *settings) as audio_file,
        ):
            if recording.speakers:
                write_speakers(audio_file, recording.speakers)
            for name, text in recording.tags:
                setattr(audio_file, name, text)
            for block in iter_block_slices(len(codes)):
                audio_file.write(levels.take(codes[block]))
    except (soundfile.LibsndfileError, AssertionError) as error:  # it asserts that all was written
        raise OSError(
            f"cannot write {os.fspath(path)}: {str(error) or 'the disk is full.'}"
        ) from None
