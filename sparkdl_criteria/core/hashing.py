"""Random bits as a function of a counter, so that a draw depends on what it is for and not on who makes it."""

from typing import TypeVar

import numpy as np

Bits = TypeVar("Bits", np.uint64, np.ndarray)
# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
_STRIDE, _FIRST, _SECOND = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def draw(key: Bits, counter: Bits) -> Bits:
    """64 random bits for a uint64 key and counter. Works on arrays, and on numbers inside a kernel."""
    bits = key + (counter + np.uint64(1)) * _STRIDE
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND
    return bits ^ (bits >> np.uint64(31))


def derive(keys: np.ndarray, counters: int | np.ndarray) -> np.ndarray:
    """New keys from an array of uint64 keys, and one counter or one for each."""
    return draw(keys, np.array(counters, ndmin=1).astype(np.uint64))
