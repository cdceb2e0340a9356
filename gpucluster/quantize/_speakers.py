"""Speaker assignments of the channels of a surround recording."""

from enum import IntEnum
from typing import Any

_GET_CHANNEL_MAP = 0x1100  # libsndfile's commands, which soundfile does not wrap
_SET_CHANNEL_MAP = 0x1101
_OPUS_FAMILY_OFFSET = 18  # in the identification header (RFC 7845)
_OPUS_SURROUND_FAMILY = b"\x01"


class Speaker(IntEnum):
    """libsndfile's channel IDs, in the order in which a WAV file stores the channels."""

    LEFT = 2
    RIGHT = 3
    CENTER = 4
    LFE = 11
    REAR_LEFT = 9
    REAR_RIGHT = 10
    LEFT_OF_CENTER = 12
    RIGHT_OF_CENTER = 13
    REAR_CENTER = 8
    SIDE_LEFT = 14
    SIDE_RIGHT = 15
    TOP_CENTER = 16
    TOP_FRONT_LEFT = 17
    TOP_FRONT_CENTER = 19
    TOP_FRONT_RIGHT = 18
    TOP_REAR_LEFT = 20
    TOP_REAR_CENTER = 22
    TOP_REAR_RIGHT = 21


_SPEAKER_BY_NUMBER = {5: Speaker.LEFT, 6: Speaker.RIGHT, 7: Speaker.CENTER}  # its "front" names
_SPEAKER_BY_NUMBER |= {speaker.value: speaker for speaker in Speaker}

_FRONT = Speaker.LEFT, Speaker.CENTER, Speaker.RIGHT
_SIDES = Speaker.SIDE_LEFT, Speaker.SIDE_RIGHT
_REAR = Speaker.REAR_LEFT, Speaker.REAR_RIGHT
_VORBIS_LAYOUTS: dict[int, tuple[Speaker, ...]] = {
    3: _FRONT,
    4: (Speaker.LEFT, Speaker.RIGHT, *_REAR),
    5: (*_FRONT, *_REAR),
    6: (*_FRONT, *_REAR, Speaker.LFE),
    7: (*_FRONT, *_SIDES, Speaker.REAR_CENTER, Speaker.LFE),
    8: (*_FRONT, *_SIDES, *_REAR, Speaker.LFE),
}


def read_speakers(audio_file: Any) -> tuple[Speaker, ...]:
    """Return each channel's speaker, or `()` if the `SoundFile` has no known surround layout."""
    if audio_file.channels <= 2:
        return ()
    if audio_file.subtype == "VORBIS" or (
        audio_file.subtype == "OPUS" and _is_surround_opus(audio_file.name)
    ):
        return _VORBIS_LAYOUTS.get(audio_file.channels, ())
    numbers = _send_channel_map(audio_file, _GET_CHANNEL_MAP, [0] * audio_file.channels)
    speakers = tuple(
        _SPEAKER_BY_NUMBER[number] for number in numbers if number in _SPEAKER_BY_NUMBER
    )
    return speakers if len(set(speakers)) == audio_file.channels else ()


def get_wav_order(speakers: tuple[Speaker, ...]) -> list[int]:
    """Return the channel indices in WAV order."""
    return [speakers.index(speaker) for speaker in Speaker if speaker in speakers]


def write_speakers(audio_file: Any, speakers: tuple[Speaker, ...]) -> None:
    """Set the channel mask of a new WAVEX or RF64 `SoundFile`. `speakers` are in WAV order."""
    _send_channel_map(audio_file, _SET_CHANNEL_MAP, list(speakers))


def _is_surround_opus(path: str) -> bool:
    """The other mapping families hold ambisonics or unrelated channels."""
    with open(path, "rb") as file:
        first_page = file.read(512)
    offset = first_page.find(b"OpusHead") + _OPUS_FAMILY_OFFSET
    return first_page[offset : offset + 1] == _OPUS_SURROUND_FAMILY


def _send_channel_map(audio_file: Any, command: int, numbers: list[int]) -> list[int]:
    """Run the libsndfile `command` on a buffer of `numbers`, and return the buffer's contents."""
    from soundfile import _ffi, _snd

    buffer = _ffi.new("int[]", numbers)
    _snd.sf_command(audio_file._file, command, buffer, _ffi.sizeof(buffer))
    return list(buffer)
