"""The stand-in's `RawKernel`: CUDA source is compiled as C++ for the host, below `shim.hpp`."""

import ctypes
import math
import shutil
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

import numpy as np

from tests.standin import device
from tests.standin.arrays import ndarray, read, written

COMPILER = shutil.which("g++")

_MANGLED = {"b": "?", "h": "u1", "i": "i4", "l": "i8", "x": "i8", "f": "f4", "d": "f8"}
_lock = threading.Lock()  # shared memory is static


@cache
def _compiled(code, name, options):
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "kernel.cpp"), Path(folder, "kernel.so")
        source.write_text(f'#include "{Path(__file__).with_name("shim.hpp")}"\n{code}\nEXPORT({name})\n')
        flags = ["-std=c++17", "-O1", "-ffp-contract=off", "-shared", "-fPIC", "-Wall", "-Werror"]
        defines = [option for option in options if option.startswith("-D")]
        subprocess.run([COMPILER, *flags, *defines, source, "-o", library], check=True)
        loaded = ctypes.CDLL(str(library))
    loaded.parameter.restype = ctypes.c_char_p
    return loaded, [loaded.parameter(i).decode().replace("7Flushed", "f") for i in range(loaded.parameters())]


def _argument(value, mangled):
    """CUDA takes the bytes of an argument as they come, so any other type would be silently wrong."""
    dtype = np.dtype(_MANGLED[mangled[-1]])
    if not mangled.startswith("P"):
        if not isinstance(value, np.generic) or value.dtype != dtype:
            raise TypeError(f"the kernel takes {dtype}, not {value!r}")
        return np.array(value)
    if value is None:
        return np.array(0, np.uintp)
    if not isinstance(value, ndarray) or value.dtype != dtype or not value.flags.c_contiguous:
        raise TypeError(f"the kernel takes a contiguous device array of {dtype}")
    return np.array((read if mangled.startswith("PK") else written)(value).ctypes.data, np.uintp)


class RawKernel:
    def __init__(self, code, name, options=()):
        assert isinstance(options, tuple)
        self._source = code, name, options

    def __call__(self, grid, block, args):
        if not all(type(n) is int and n > 0 for n in grid + block) or math.prod(block) > 1024:
            raise ValueError(f"invalid configuration {grid}, {block}")
        with _lock:
            library, parameters = _compiled(*self._source)
            values = [_argument(*pair) for pair in zip(args, parameters, strict=True)]
            pointers = np.array([value.ctypes.data for value in values], np.uintp)
            sizes = np.array([(*grid, 1, 1)[:3], (*block, 1, 1)[:3]], np.uint32)
            if library.launch(ctypes.c_void_p(sizes.ctypes.data), ctypes.c_void_p(pointers.ctypes.data)):
                raise device.gpu.fault("some threads of a block missed a __syncthreads")
        device.gpu.count(launches=1)
