"""The output of `RandomState.standard_normal`, computed several times faster.

NumPy has frozen that stream: MT19937 (Matsumoto and Nishimura, 1998) generates 53-bit uniform
values, and Marsaglia's polar method converts each pair inside the unit circle to two normal values.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..jit.decorators import jit_inline, jit_kernel
from ..jit.scheduler import WorkRange, dispatch_parallel
from ..jit.simd import cast_pointer, convert_lanes, load8, load_vector, offset_pointer, store_vector
from ..jit.threads import ParallelFor
from ..jit.vector import LANES, Pointer, Vec

_BLOCK_SIZE = 2**17
_STATE_WORDS = 624
_TWIST_OFFSET = 397


@jit_inline
def _shift_right_logical(words: Vec, n_bits: int) -> Vec:
    return words >> n_bits & (1 << 32 - n_bits) - 1


@jit_inline
def _twist_state(key: Pointer) -> None:
    """Advance the MT19937 state: write the new state after the old one, then copy it back."""
    for i in range(0, _STATE_WORDS, LANES):
        joined = (load_vector(key, i) & -0x80000000) | (load_vector(key, i + 1) & 0x7FFFFFFF)
        odd_mask = joined << 31 >> 31
        store_vector(
            key,
            _STATE_WORDS + i,
            load_vector(key, i + _TWIST_OFFSET)
            ^ _shift_right_logical(joined, 1)
            ^ (odd_mask & 0x9908B0DF),
        )
    for i in range(0, _STATE_WORDS, LANES):
        store_vector(key, i, load_vector(key, _STATE_WORDS + i))


@jit_kernel
def _draw_in_circle(
    key: np.ndarray, n_consumed: int, words: np.ndarray, uniforms: np.ndarray, out: np.ndarray
) -> int:
    """Fill `out` with points in the unit circle. Return the new `n_consumed` (words of `key`)."""
    n_filled = 0
    n_buffered = 0
    while True:
        if n_consumed == _STATE_WORDS:
            _twist_state(offset_pointer(key, 0))
            n_consumed = 0
        for i in range(0, _STATE_WORDS - n_consumed, LANES):
            word = load_vector(key, n_consumed + i)
            word = word ^ _shift_right_logical(word, 11)
            word = word ^ (word << 7 & 0x9D2C5680)
            word = word ^ (word << 15 & 0xEFC60000)
            store_vector(words, n_buffered + i, word ^ _shift_right_logical(word, 18))
        n_buffered += _STATE_WORDS - n_consumed
        n_uniforms = n_buffered // 4 * 2
        for i in range(0, n_uniforms, 8):
            word_pairs = load8(cast_pointer(offset_pointer(words, 0), np.int64), i)
            high = convert_lanes(word_pairs >> 5 & 2**27 - 1, np.int32)
            low = word_pairs >> 38 & 2**26 - 1
            low = convert_lanes(convert_lanes(low, np.int32), np.float64)
            store_vector(
                uniforms, i, (convert_lanes(high, np.float64) * 2.0**26 + low) * 2.0**-52 - 1.0
            )
        for i in range(0, n_uniforms, 2):
            x = offset_pointer(uniforms, i)[0]
            y = offset_pointer(uniforms, i)[1]
            offset_pointer(out, n_filled)[0] = y
            offset_pointer(out, n_filled)[1] = x
            n_filled += 2 * ((x * x + y * y < 1) & (x * x + y * y > 0))
            if n_filled == len(out):
                return _STATE_WORDS - (n_buffered - 2 * i - 4)
        n_consumed = _STATE_WORDS
        n_buffered -= 2 * n_uniforms
        for i in range(n_buffered):
            words[i] = words[2 * n_uniforms + i]


@jit_kernel
def _apply_polar_transform(work_range: WorkRange, points: np.ndarray) -> None:
    if dispatch_parallel(work_range):
        return
    for i in range(work_range.start, work_range.stop):
        point = offset_pointer(points, 2 * i)
        squared_norm = point[1] * point[1] + point[0] * point[0]
        factor = math.sqrt(-2 * math.log(squared_norm) / squared_norm)
        point[0], point[1] = point[0] * factor, point[1] * factor


def iter_normal_blocks(random_state: np.random.RandomState, count: int) -> Iterator[np.ndarray]:
    """Yield `random_state.standard_normal(count)` in blocks, which may share one buffer."""
    state: Any = random_state.get_state(legacy=False)
    if state["bit_generator"] == "MT19937" and count > _STATE_WORDS:
        if state["has_gauss"]:
            yield random_state.standard_normal(1)
            state["has_gauss"] = 0
            state["gauss"] = 0.0
            count -= 1
        key = np.zeros(2 * _STATE_WORDS, np.int32)
        n_consumed = state["state"]["pos"]
        key[:_STATE_WORDS] = state["state"]["key"].view(np.int32)
        scratch = (np.zeros(2 * _STATE_WORDS, np.int32), np.empty(_STATE_WORDS))
        buffer = np.empty(_BLOCK_SIZE)
        while count > 1:
            points = buffer[: count // 2 * 2]
            n_consumed = _draw_in_circle(key, n_consumed, *scratch, points)
            ParallelFor(len(points) // 2, 6).run_kernel(_apply_polar_transform, points)
            count -= len(points)
            yield points
        state["state"] = {"key": key[:_STATE_WORDS].view(np.uint32), "pos": n_consumed}
        random_state.set_state(state)
    for start in range(0, count, _BLOCK_SIZE):
        yield random_state.standard_normal(min(_BLOCK_SIZE, count - start))
