"""NumPy's dtypes and rules, and the work that NumPy does itself."""

import cmath
import ctypes
import sys
from contextlib import AbstractContextManager
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from halfcat.backends.base import Arrays, Backend, Box, is_tensor, is_traced, ready_to_round
from halfcat.backends.numpy import internals
from halfcat.core.modes import CAT, STACK
from halfcat.core.shapes import Shape, is_skipped, joined_shape
from halfcat.core.status import INPUT_BYTES, OK, TINY, UNSUPPORTED
from halfcat.core.table import encode_dtype
from halfcat.runtime import control

#: A fill further than this above its stored value was clipped, not rounded. float8 needs 1/8.
_ROUNDING = 1.13
_ndarray, _modules, _probed_api = np.ndarray, sys.modules, cache(internals.probe)


def _views(whole: Any, axis: int, mode: int, extents: Shape) -> list[Any]:
    before, start, views = (slice(None),) * axis, 0, []
    for extent in extents:
        views.append(whole[(*before, start if mode & STACK else slice(start, start + extent), ...)])
        start += extent
    return views


def _not_a_tensor(value: Any, name: str) -> Any:
    if is_tensor(value):
        raise TypeError(f"{name} is a torch tensor, but input is not: arrays and tensors cannot be mixed")
    return value


class NumPyBackend(Backend):
    name, title, library = "numpy", "NumPy", np
    array_type, int32, int64 = np.ndarray, np.dtype(np.int32), np.dtype(np.int64)
    plain_types, plain_joins = (np.ndarray, np.memmap), (np.concatenate, np.stack)
    resizes_out = False
    _knows_ml_dtypes = True  # there is nothing to learn until the backend is linked

    def precheck(self, arrays: Arrays, work: int) -> int:
        for array in arrays:
            if type(array) is not _ndarray and type(array) is not np.memmap:
                return UNSUPPORTED
        work += (arrays[0].nbytes + INPUT_BYTES) * len(arrays)
        return TINY if work < self.tiny_bytes else OK

    def probe(self) -> tuple[Any, ...]:
        _probed_api()
        return ()

    def publish(self) -> None:
        from halfcat.jit import loader

        for name, address in _probed_api().items():
            loader.publish(f"halfcat_{name}", address)
        control.start()
        functions = tuple(control.core[f"handler_{name}"] for name in ("malloc", "calloc", "realloc", "free"))
        handler = loader.keep_forever(internals.MemoryHandler(b"halfcat", 1, None, functions))
        signature = ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
        new_capsule = internals.python_api("PyCapsule_New", *signature)
        capsule = new_capsule(ctypes.addressof(handler), loader.keep_forever(b"mem_handler"), None)
        for name, value in {"handler": capsule, "ndarray": np.ndarray, "memmap": np.memmap}.items():
            loader.publish_object(f"halfcat_numpy_{name}", value)
        loader.publish("halfcat_numpy_cast_name", ctypes.create_string_buffer(b"cast"))

    def dtype_codes(self) -> dict[Any, int]:
        # ml_dtypes takes half a second to import, and no array has its dtypes until someone else has.
        self._knows_ml_dtypes = "ml_dtypes" in _modules
        members = vars(import_module("ml_dtypes")) if self._knows_ml_dtypes else {}
        added = (value for value in members.values() if isinstance(value, type))
        scalars = [*("?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"])]
        codes: dict[Any, int] = {}
        for dtype in map(np.dtype, [*scalars, *(kind for kind in added if issubclass(kind, np.generic))]):
            is_twin = dtype.kind == "i" and np.dtype(dtype.name).num != dtype.num  # as longlong is of long
            code = encode_dtype("" if is_twin else dtype.name, dtype.itemsize, dtype.num)
            for spelling in (dtype, dtype.type, dtype.name):
                codes.setdefault(spelling, code)
        for dtype in map(np.dtype, scalars):
            codes |= dict.fromkeys((dtype.char, dtype.str, dtype.str[1:]), codes[dtype])
        codes |= {alias: codes[np.dtype(alias)] for alias in ("half", "single", "double", float, int)}
        return codes

    def has_new_dtypes(self) -> bool:
        return not self._knows_ml_dtypes and "ml_dtypes" in _modules

    def promote(self, first: Any, second: Any) -> Any:
        try:
            return np.promote_types(first, second)
        except TypeError:
            return None

    def can_cast(self, source: Any, target: Any) -> bool:
        return np.can_cast(source, target, "same_kind")

    def kernels_cast(self, source: Any, target: Any) -> bool:
        """Releases of ml_dtypes differ in how they round what float32 cannot hold."""
        is_unsettled = target.name == "bfloat16" and not np.can_cast(source, np.float32)
        return self.can_cast(source, target) and not is_unsettled

    def shapes(self, arrays: Arrays, label: str = "input") -> list[Shape]:
        self._refuse_tensors(arrays, label)
        if label == "out":
            for array in arrays:
                if not hasattr(array, "dtype"):
                    raise TypeError(f"out must be an array, not a {type(array).__name__}")
        return [array.shape if type(array) is _ndarray else np.shape(array) for array in arrays]

    def _refuse_tensors(self, arrays: Arrays, label: str) -> None:
        tensor = getattr(_modules.get("torch"), "Tensor", ())
        if any(issubclass(kind, tensor) for kind in set(map(type, arrays))):
            i = next(i for i, array in enumerate(arrays) if isinstance(array, tensor))
            raise TypeError(
                f"{label} {i} is a torch tensor, but the first input is not: "
                "arrays and tensors cannot be mixed"
            )

    def may_overlap(self, first: Arrays, second: Arrays) -> bool:
        if is_traced():
            return True
        # NumPy copies a list before it writes anything, but views any other kind of buffer.
        read = [array for array in first if not isinstance(array, list | tuple)]
        written = [array for array in second if isinstance(array, _ndarray)]
        return any(not isinstance(a, _ndarray) or np.may_share_memory(a, b) for b in written for a in read)

    def checked_dtype(self, dtype: Any) -> Any:
        return np.dtype(dtype)

    def is_half(self, dtype: Any) -> bool:
        return dtype.type.__name__ in ("float16", "bfloat16")

    def same_dtype(self, first: Any, second: Any) -> bool:
        return first.dtype.newbyteorder("=") == second.dtype.newbyteorder("=")

    def half_result(self, operands: Arrays) -> Any:
        dtypes = {x.dtype for x in operands if hasattr(x, "dtype")}
        is_half = len(dtypes) == 1 and self.is_half(*dtypes) and complex not in map(type, operands)
        return dtypes.pop() if is_half else None

    def array(self, value: Any, name: str) -> Any:
        """In the machine's byte order. Subclasses and duck arrays stay as they are."""
        if value is None:
            raise TypeError(f"{name} must be an array, not None")
        if isinstance(value, np.generic) or not hasattr(value, "__array_function__"):
            value = np.asarray(_not_a_tensor(value, name))
        return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))

    def indices(self, value: Any, like: Any) -> Any:
        index = np.asarray(_not_a_tensor(value, "index"))
        if index.dtype.kind not in "iu" and index.size:
            raise TypeError(f"index has dtype {index.dtype}, but integers are needed")
        if index.dtype == np.uint64 and index.size and index.max() >= 2**63:
            raise IndexError(f"index {index.max()} is out of range for any array")
        return index.astype(np.int64, copy=False).view(np.int64)

    def row_major(self, x: Any) -> Any:
        return np.asarray(x, order="C") if type(x) in self.plain_types else x

    def is_row_major(self, x: Any) -> bool:
        return isinstance(x, _ndarray) and x.flags.c_contiguous

    def astype(self, x: Any, dtype: Any) -> Any:
        return x.astype(dtype)

    def widen(self, value: Any) -> Any:
        is_narrow = hasattr(value, "dtype") and (self.is_half(value.dtype) or value.dtype == np.float32)
        return value.astype(np.float64) if is_narrow else value

    def narrow(self, wide: Any, dtype: Any) -> Any:
        if "numpy.ma" in _modules and wide is np.ma.masked:
            return wide
        # ml_dtypes may cast by way of float32.
        return (ready_to_round(np, wide, wide) if dtype.name == "bfloat16" else wide).astype(dtype)

    def top_indices(self, x: Any, k: int, largest: bool) -> Any:
        if largest:
            return np.argpartition(x, -k)[..., -k:]
        return np.argpartition(x, k - 1)[..., :k]

    def take_along(self, x: Any, index: Any, axis: int) -> Any:
        return np.take_along_axis(x, index, axis)

    def quietly(self) -> AbstractContextManager[Any]:
        return np.errstate(all="ignore")

    def join(self, arrays: Arrays, dim: int, mode: int, dtype: Any, out: Any) -> Any:
        self._refuse_tensors(arrays, "input")
        keywords = {"out": out} if out is not None else {"dtype": dtype} if dtype is not None else {}
        if "numpy.ma" in _modules and out is None and any(map(np.ma.isMaskedArray, arrays)):
            # NumPy's plain joins drop the masks.
            masks = self.join([np.ma.getmaskarray(array) for array in arrays], dim, mode, None, None)
            data = self.join([np.ma.getdata(array) for array in arrays], dim, mode, dtype, None)
            return np.ma.MaskedArray(data, masks)
        try:
            return self.plain_joins[mode](arrays, axis=dim, **keywords)
        except ValueError:
            shapes = self.shapes(arrays)
            kept = [a for a, shape in zip(arrays, shapes, strict=True) if not is_skipped(shape, len(shape))]
            if mode & STACK or len(kept) in (0, len(arrays)):
                raise
        joined_shape(shapes, dim, stack=False)
        if not keywords:
            keywords = {
                "dtype": np.result_type(
                    *(getattr(array, "dtype", None) or np.asarray(array) for array in arrays)
                )
            }
        return self.plain_joins[CAT](kept, axis=dim, **keywords)

    def cut(self, whole: Any, axis: int, mode: int, extents: Shape) -> tuple[Any, ...]:
        plain = np.asarray(whole) if type(whole) is np.memmap else whole
        return tuple([view.copy() for view in _views(plain, axis, mode, extents)])

    def cut_into(self, out: Arrays, whole: Any, axis: int, mode: int, extents: Shape) -> None:
        self.assign(out, _views(whole, axis, mode, extents))

    def as_array(self, value: Any, dtype: Any = None) -> Any:
        return np.asanyarray(value, dtype)

    def representable(self, fill: Any, dtype: Any) -> Any:
        try:
            if dtype.kind in "mM":
                stored = np.array(fill, dtype)
                kept = np.isnat(stored) or type(fill) is int or stored == np.array(fill, dtype.char)
                return stored if kept else None
            fill = fill.item() if isinstance(fill, np.generic) else fill
            with np.errstate(all="ignore"):
                stored = np.array(fill, dtype)
            value = stored.item()
            if value == fill or (value != value and fill != fill):
                return stored
            finite = isinstance(value, float | complex) and cmath.isfinite(value) and cmath.isfinite(fill)
            return stored if finite and abs(fill) <= max(abs(value) * _ROUNDING, 1) else None
        except (ValueError, OverflowError, TypeError):
            return None

    def pad(self, array: Any, shape: Shape, box: Box, fill: Any) -> Any:
        padded = np.full(shape, fill, array.dtype)
        if "numpy.ma" in _modules and np.ma.isMaskedArray(array):
            padded = np.ma.MaskedArray(padded)
        padded[box] = array
        return padded

    def assign(self, targets: Arrays, sources: Arrays) -> None:
        for i, target in enumerate(targets):
            if isinstance(target, _ndarray) and not target.flags.writeable:
                raise ValueError(f"out {i} is read-only")
        for target, source in zip(targets, sources, strict=True):
            target[...] = source


NUMPY = NumPyBackend()
