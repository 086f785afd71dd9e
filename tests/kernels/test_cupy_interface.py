"""The stand-in against the real CuPy, and the CUDA source against its compilers. No GPU is needed."""

import ctypes
import importlib
import importlib.util
import inspect
import itertools
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from daskblas.kernels.cpu import blas
from daskblas.kernels.cuda.backend import Cuda
from daskblas.kernels.cuda.stencil import kernel_source
from daskblas.operands.on_device import LOOPS
from tests import standin
from tests.helpers import FLOATS, assert_same, values
from tests.standin import arrays, device

STOOD_IN = [(module, name) for module, members in standin.MODULES.items() for name in members]
DTYPES = [np.dtype("f4"), np.dtype("f8")]


def parameters(function):
    """Name, kind and default of each. Cython may give them only in the first line of the docstring."""
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:
        text = re.match(r"[\w.]+\((.*)\)", function.__doc__.strip().splitlines()[0])[1]
        untyped = re.sub(r"(^|, )(?:\w+ )+(\w+)", r"\1\2", text)
        return parameters(eval(f"lambda {untyped}: 0"))


def passes_on(function):
    """Whether it takes *args, as does the constructor of a mixin such as `spmatrix`."""
    return inspect.isfunction(function) and any(p.kind is p.VAR_POSITIONAL for p in parameters(function))


def assert_accepts(real, ours):
    """Every call that the stand-in accepts means the same to CuPy."""
    if isinstance(real, type) and passes_on(real.__init__):
        real = next(x.__init__ for x in real.__mro__ if not passes_on(x.__init__))
    theirs, mine = ([p for p in parameters(f) if p.name != "self"] for f in (real, ours))
    by_name = {p.name: p for p in theirs}
    for place, p in enumerate(mine):
        if p.kind is p.VAR_POSITIONAL:
            assert theirs[place].kind is p.kind
            continue
        assert p.name in by_name, f"{real} has no parameter {p.name}"
        assert p.kind is p.KEYWORD_ONLY or (theirs[place].name, theirs[place].kind) == (p.name, p.kind)
        assert p.default is p.empty or p.default == by_name[p.name].default
    required = {p.name for p in theirs if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD}
    assert required <= {p.name for p in mine}


class HostArray(np.ndarray):
    """A NumPy array with the attributes by which `cupy.cublas` addresses one of its own."""

    _c_contiguous = property(lambda self: self.flags.c_contiguous)
    _f_contiguous = property(lambda self: self.flags.f_contiguous)
    data = property(lambda self: SimpleNamespace(ptr=self.ctypes.data))


def on_fortran_blas(name, letters, addresses):
    """A routine of cuBLAS, whose arguments are Fortran's after the handle."""

    def routine(handle, *args):
        flags = [choices[i : i + 1] for choices, i in zip(letters, args, strict=False)]
        rest = [
            np.ctypeslib.as_array(ctypes.cast(x, ctypes.POINTER(ctypes.c_uint8)), (1,))
            if i in addresses
            else x
            for i, x in enumerate(args[2:], 2)
        ]
        blas.call(name, *flags, *rest)

    return routine


@pytest.fixture
def cublas():
    """CuPy's own `cupy.cublas`, on the host's BLAS."""
    cupy = pytest.importorskip("cupy")
    library = mock.Mock(CUBLAS_OP_N=0, CUBLAS_OP_T=1, CUBLAS_OP_C=2)
    library.CUBLAS_FILL_MODE_LOWER, library.CUBLAS_FILL_MODE_UPPER = 0, 1
    for prefix in "sdcz":
        setattr(library, prefix + "gemm", on_fortran_blas(prefix + "gemm", [b"NTC"] * 2, (5, 6, 8, 10, 11)))
        setattr(library, prefix + "syrk", on_fortran_blas(prefix + "syrk", [b"LU", b"NTC"], (4, 5, 7, 8)))
    spec = importlib.util.spec_from_file_location("cublas", cupy.__path__[0] + "/cublas.py")
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules, {"cupy_backends.cuda.libs": SimpleNamespace(cublas=library)}):
        spec.loader.exec_module(module)
    module.device = mock.Mock()
    module.cupy = SimpleNamespace(
        ndarray=cupy.ndarray, empty=lambda *a, **k: np.empty(*a, **k).view(HostArray)
    )
    return module


@pytest.mark.parametrize("dtype", FLOATS)
def test_cupys_wrappers_hand_blas_what_the_back_end_means(cublas, dtype):
    gpu = object.__new__(Cuda)
    gpu._cublas = cublas
    for m, n, k, first, second in itertools.product((1, 19), (1, 4), (1, 3), "CF", "CF"):
        a, b = values((m, k), dtype).copy(first), values((n, k), dtype, 1).copy(second)
        c = np.ones((m, n), dtype)
        gpu.gemm(c.view(HostArray), a.view(HostArray), b.view(HostArray), 2)
        assert_same(c, 1 + 2 * a @ b.T)
        for hermitian in {False, dtype[0] == "c"}:
            c = np.ones((m, m), dtype)
            gpu.syrk(c.view(HostArray), a.view(HostArray), 2, hermitian)
            assert_same(np.tril(c), np.tril(1 + 2 * a @ (a.conj() if hermitian else a).T))


@pytest.mark.parametrize(("module", "name"), STOOD_IN)
def test_cupy_has_what_the_stand_in_offers(cublas, module, name):
    with mock.patch.dict(vars(sys.modules["cupy"].cuda), cublas=mock.Mock()):  # its import loads the library
        real = getattr(cublas if module == "cupy.cublas" else importlib.import_module(module), name)
    ours = standin.MODULES[module][name]
    if name != "ndarray":
        assert_accepts(real, ours)
    for member, value in vars(ours).items() if isinstance(ours, type) else ():
        if member.startswith("_") and not member.endswith("__"):
            continue
        if inspect.isfunction(value) or isinstance(value, property):
            assert hasattr(real, member), f"{real} has no {member}"
        if inspect.isfunction(value) and not member.startswith("_"):
            assert_accepts(getattr(real, member), value)


@pytest.mark.parametrize("name", sorted(LOOPS.keys() - {"where"}))
def test_cupy_has_numpys_loops_for_the_functions_of_operands(name):
    ours = getattr(np, name)
    theirs = getattr(pytest.importorskip("cupy"), ours.__name__)
    for given, _, result in (x.partition("->") for x in ours.types):
        if len(set(given)) == 1 and given[0] in LOOPS[name]:
            chosen = next(x for x in theirs.types if all(map(np.can_cast, given, x)))  # as CuPy chooses
            assert np.dtype(chosen[-1]) == result


def test_a_full_gpu_raises_a_memory_error():
    assert issubclass(pytest.importorskip("cupy").cuda.memory.OutOfMemoryError, MemoryError)


def assert_rounds_as_the_host(ptx, dtype):
    """No step of the grid is fused or flushed. The one multiply-add is in the sum of squares."""
    bits = 8 * dtype.itemsize
    assert all(f"{op}.rn.f{bits}" in ptx for op in ("add", "sub", "mul"))
    assert not re.search(r"\b(add|sub|mul|cvt)\S*\.ftz|fma\S*\.f32", ptx)
    assert all(a == b for a, b in re.findall(r"fma\.rn\.f64\s+\S+, (\S+), (\S+),", ptx))


@pytest.mark.parametrize("dtype", DTYPES)
def test_nvcc_compiles_the_stencil(tmp_path, dtype):
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not on PATH")
    code, name, options = kernel_source(dtype)
    (tmp_path / "k.cu").write_text(code)
    command = ["nvcc", *options, "-ftz=true", "-arch=sm_80", "-Werror", "all-warnings"]  # CuPy adds -ftz
    subprocess.run([*command, "--cubin", "--keep", "k.cu"], cwd=tmp_path, check=True)
    ptx = (tmp_path / "k.ptx").read_text()
    assert f".entry {name}(" in ptx
    assert_rounds_as_the_host(ptx, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_nvrtc_compiles_the_stencil(dtype):
    pytest.importorskip("cupy")
    from cupy.cuda import nvrtc

    code, name, options = kernel_source(dtype)
    program = nvrtc.createProgram(code, "stencil.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*options, "-ftz=true", "-arch=sm_80"))
        assert nvrtc.getCUBIN(program)
        ptx = nvrtc.getPTX(program).decode()
    finally:
        print(nvrtc.getProgramLog(program))
        nvrtc.destroyProgram(program)
    assert f".entry {name}(" in ptx
    assert_rounds_as_the_host(ptx, dtype)


def test_the_stand_in_refuses_host_operands_and_too_much_memory(fake_gpu):
    x, host = arrays.zeros((2, 2)), np.zeros((2, 2))
    gemm = standin.MODULES["cupy.cublas"]["gemm"]
    for mixed in (lambda: x + host, lambda: host @ x, lambda: np.asarray(x), lambda: gemm("N", "T", x, host)):
        with pytest.raises(TypeError):
            mixed()
    fake_gpu.taken = fake_gpu.memory - 100
    with pytest.raises(MemoryError):
        arrays.zeros(100)


def test_the_stand_in_sees_races(fake_gpu):
    x, host, stream = arrays.empty(3), np.ones(3), device.Stream(non_blocking=True)
    with pytest.raises(device.RaceError, match="two streams"):
        x.set(host, stream)
    device.get_current_stream().synchronize()
    x.set(host, stream)
    with pytest.raises(device.RaceError, match="two streams"):
        x + 1
    host[0] = 2
    with pytest.raises(device.RaceError, match="host memory changed"):
        stream.synchronize()
    assert (x + 1).get().tolist() == [2, 2, 2]
    x[:1][...] = 5
    assert x[1:].get(stream).tolist() == [1, 1]
    with pytest.raises(device.RaceError, match="two streams"):
        x[:2].get(stream)
    fake_gpu.faults.clear()
