"""Builds cuda_driver/libcuda.c, the stand-in for NVIDIA's driver."""

import os
import subprocess
from pathlib import Path

from cuda import pathfinder

FOLDER = Path(__file__).parent / "cuda_driver"


def build(folder):
    """Compile it into `folder`, and return the environment of a process that loads it."""
    headers, library = pathfinder.find_nvidia_header_directory("cudart"), folder / "libcuda.so.1"
    options = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", f"-I{headers}"]
    subprocess.run(["gcc", *options, FOLDER / "libcuda.c", "-o", library], check=True)
    (folder / "libcuda.so").symlink_to(library)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    return {**os.environ, "LD_LIBRARY_PATH": path, "NUMBA_ENABLE_CUDASIM": "0"}
