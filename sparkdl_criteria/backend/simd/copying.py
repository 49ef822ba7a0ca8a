"""Copying and filling `size` numbers of flat arrays. Masked vectors keep short rows quick, and large results stream.

A kernel that calls these ends with `finish_streams`.
"""

import numpy as np

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.streaming import BUFFER_STEP, is_large, stream, stream_value
from sparkdl_criteria.backend.simd.vectors import load, load_part, splat, store, store_part, width

# The cache lines at both ends of a row take ordinary stores, so a shorter row gains nothing from streaming.
_MIN_STREAMED = 256


@helper
def copy_row(source: np.ndarray, at: int, size: int, result: np.ndarray, to: int) -> None:
    """result[to : to + size] = source[at : at + size]"""
    if size >= _MIN_STREAMED and is_large(result):
        stream(source[at:], result[to : to + size], (source[at:],), BUFFER_STEP)
        return
    c = 0
    while c + width(result) <= size:
        store(result, to + c, load(source, at + c))
        c += width(result)
    if c < size:
        store_part(result, to + c, size - c, load_part(source, at + c, size - c, 0))


@helper
def fill_row(value: float, size: int, result: np.ndarray, to: int) -> None:
    """result[to : to + size] = value"""
    if size >= _MIN_STREAMED and is_large(result):
        stream_value(value, result[to : to + size])
        return
    c, lanes = 0, splat(value, result)
    while c + width(result) <= size:
        store(result, to + c, lanes)
        c += width(result)
    if c < size:
        store_part(result, to + c, size - c, lanes)
