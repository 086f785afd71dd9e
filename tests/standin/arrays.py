"""The stand-in's arrays. They have only what is listed here, and never turn into NumPy's by themselves."""

import operator

import numpy as np

from tests.standin import device

_SCALARS = (bool, int, float, complex, np.generic)


class _Memory(device.Allocation):
    """It also knows which bytes are being written, since the others may be copied out meanwhile."""

    _writes = ()

    def use(self, stream, writes, part=None):
        with self._gpu.lock:
            super().use(stream, writes)
            if writes:
                self._writes = [*self._unfinished(), (stream, stream.epoch, part)]

    def _unfinished(self):
        return [(stream, epoch, part) for stream, epoch, part in self._writes if epoch == stream.epoch]

    def copy_out(self, stream, values):
        with self._gpu.lock:
            for other, _, part in self._unfinished():
                if other is not stream and (part is None or np.may_share_memory(part, values)):
                    raise self._gpu.fault("two streams use one array, and neither has waited for the other")


def read(x):
    """The values of an operand of work on the current stream."""
    if isinstance(x, ndarray):
        x._memory.use(device.get_current_stream(), writes=False)
        return x._values
    if not isinstance(x, _SCALARS):
        raise TypeError(f"Unsupported type {type(x)}")
    return x


def written(x):
    if not isinstance(x, ndarray):
        raise TypeError(f"Unsupported type {type(x)}")
    x._memory.use(device.get_current_stream(), writes=True, part=x._values)
    return x._values


def made(values):
    """New memory on the device, which holds `values`."""
    values = np.asarray(values)
    if values.dtype.kind not in "biufc" or values.dtype.char in "gG" or not values.dtype.isnative:
        raise ValueError(f"Unsupported dtype {values.dtype}")
    array = object.__new__(ndarray)
    array._values, array._memory = values, _Memory(values.nbytes)
    return array


def empty(shape, dtype=float, order="C"):
    values = np.empty(shape, dtype, order)
    values.reshape(-1, order="A").view(np.uint8)[...] = 0xFF  # NaN, for floats
    return made(values)


def zeros(shape, dtype=float, order="C"):
    return made(np.zeros(shape, dtype, order))


def asarray(a, dtype=None):
    if isinstance(a, ndarray):
        return a if dtype is None else a.astype(dtype, copy=False)
    device.gpu.count(bytes_in=np.asarray(a).nbytes)
    return made(np.array(a, dtype))


def _binary(function):
    def method(self, other):
        with np.errstate(all="ignore"):
            return made(function(read(self), read(other)))

    return method


def _in_place(function):
    def method(self, other):
        with np.errstate(all="ignore"):
            function(written(self), read(other))
        return self

    return method


def _lists_rows(index):
    return isinstance(index, ndarray) and index.ndim == 1 and index.dtype.kind == "i"


def _plain(index):
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is None or part is ... or isinstance(part, slice | int | np.integer) for part in parts):
        raise TypeError(f"the stand-in takes no index such as {index}")
    return parts if ... in parts else (*parts, ...)


class ndarray:
    __array_priority__ = 100

    shape = property(lambda self: self._values.shape)
    dtype = property(lambda self: self._values.dtype)
    ndim = property(lambda self: self._values.ndim)
    size = property(lambda self: self._values.size)
    nbytes = property(lambda self: self._values.nbytes)
    itemsize = property(lambda self: self._values.itemsize)
    strides = property(lambda self: self._values.strides)
    flags = property(lambda self: self._values.flags)
    T = property(lambda self: self._derived(self._values.T))

    __add__, __mul__, __matmul__ = map(_binary, (operator.add, operator.mul, operator.matmul))
    __iadd__, __isub__, __imul__ = map(_in_place, (operator.iadd, operator.isub, operator.imul))
    __irshift__ = _in_place(operator.irshift)

    def _derived(self, values):
        """A view if NumPy made one, and else a copy."""
        if values.size and not np.may_share_memory(values, self._values):
            read(self)
            return made(values)
        view = object.__new__(ndarray)
        view._values, view._memory = values, self._memory
        return view

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        """CuPy's rules of promotion are not quite NumPy's, so the arguments must have a loop's dtypes."""
        if method != "__call__" or kwargs or ufunc.signature:
            return NotImplemented
        args = [read(x) for x in inputs]
        given = tuple(np.asarray(x).dtype for x in args)
        if ufunc.resolve_dtypes((*given, None))[:-1] != given:
            raise TypeError(f"{ufunc.__name__} has no loop for {given}")
        with np.errstate(all="ignore"):
            return made(ufunc(*args, order="C"))

    def __array_function__(self, func, types, args, kwargs):
        """`where`, and what `dask.array` needs to turn and to join chunks."""
        if func is np.where and len(args) == 3:
            return made(func(*map(read, args)))
        if func is np.concatenate:
            return made(func([read(x) for x in args[0]], *args[1:], **kwargs))
        if func is np.transpose:
            return self._derived(func(self._values, *args[1:], **kwargs))
        return NotImplemented

    def __reduce__(self):
        return asarray, (self.get(),)

    def __len__(self):
        return len(self._values)

    def __getitem__(self, index):
        if _lists_rows(index):
            return made(read(self)[read(index)])
        return self._derived(self._values[_plain(index)])

    def __setitem__(self, index, value):
        written(self)[read(index) if _lists_rows(index) else _plain(index)] = read(value)

    def __int__(self):
        return int(self.get())

    def __bool__(self):
        return bool(self.get())

    def reshape(self, *shape):
        return self._derived(self._values.reshape(*shape))

    def transpose(self, *axes):
        return self._derived(self._values.transpose(*axes))

    def swapaxes(self, axis1, axis2):
        return self._derived(self._values.swapaxes(axis1, axis2))

    def view(self, dtype=None):
        return self._derived(self._values.view(dtype))

    def astype(self, dtype, order="K", *, copy=True):
        return self._derived(read(self).astype(dtype, order, copy=copy))

    def copy(self, order="C"):
        return made(read(self).copy(order))

    def conj(self):
        return self._derived(read(self).conj())

    def min(self):
        return made(read(self).min())

    def max(self):
        return made(read(self).max())

    def any(self):
        return made(read(self).any())

    def get(self, stream=None, order="C", out=None):
        stream = stream or device.get_current_stream()
        self._memory.copy_out(stream, self._values)
        if not (self.flags.forc if out is None and order == "A" else self.flags.c_contiguous):
            device.Allocation(self.nbytes)
        if out is None:
            out = np.empty(self.shape, self.dtype, "F" if order != "C" and self.flags.f_contiguous else "C")
        self._check_host(out)
        if not out.flags.forc:
            raise RuntimeError("`out` cannot be specified when copying to non-contiguous ndarray")
        out[...] = self._values
        overlaps = stream is not device.get_current_stream()
        device.gpu.count(bytes_out=self.nbytes, bytes_streamed_out=self.nbytes * overlaps)
        stream.synchronize()
        return out

    def set(self, arr, stream=None):
        self._check_host(arr)
        if not self.flags.forc:
            raise RuntimeError("Cannot set to non-contiguous array")
        if not (arr.flags.c_contiguous if self.flags.c_contiguous else arr.flags.f_contiguous):
            raise RuntimeError("CuPy would transfer from a temporary copy")
        stream = stream or device.get_current_stream()
        self._memory.use(stream, writes=True)
        self._values[...] = arr
        with device.gpu.lock:
            stream.sources.append((arr, arr.tobytes()))
        overlaps = stream is not device.get_current_stream() and device.is_pinned(arr)
        device.gpu.count(bytes_in=self.nbytes, bytes_streamed=self.nbytes * overlaps)

    def _check_host(self, values):
        if not isinstance(values, np.ndarray) or values.dtype != self.dtype:
            raise TypeError(f"a transfer needs a NumPy array of {self.dtype}")
        if values.shape != self.shape:
            raise ValueError(f"Shape mismatch: {self.shape} and {values.shape}")
