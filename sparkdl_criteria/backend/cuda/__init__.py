"""Compiling for a GPU, and arrays on one. Its modules load CUDA, so import them only after `require_cuda`."""

import importlib.util
import sys

import numba


def require_cuda(owner: str) -> None:
    """Raise an error that says what to install, unless numba can compile for a GPU."""
    if not (numba.config.ENABLE_CUDASIM or "numba_cuda" in sys.modules or importlib.util.find_spec("numba_cuda")):
        raise ModuleNotFoundError(f"{owner}: a GPU needs the extra cuda; pip install 'numba-cuda[cu13]', or [cu12]")
