"""NumPy's dtypes and rules, and the work that NumPy does itself."""

import cmath
import ctypes
import sys
from importlib import import_module
from typing import Any

import numpy as np

from halfcat.backends.base import Backend, is_traced
from halfcat.backends.binding import Arrays
from halfcat.core.shapes import Shape, is_skipped, joined_shape
from halfcat.core.status import INPUT_BYTES, OK, STACK, TINY, UNSUPPORTED
from halfcat.core.table import encode_dtype
from halfcat.runtime import control

# Positions in the tables of NumPy's C API, which are fixed for NumPy 2.
_ARRAY_API = {"PyArray_DescrFromType": 45, "PyArray_NewFromDescr": 94, "PyDataMem_SetHandler": 304}
_UFUNC_API = {"PyUFunc_GiveFloatingpointErrors": 46}
#: A fill further than this above its stored value was clipped, not rounded. float8 needs 1/8.
_ROUNDING = 1.13
_ndarray, _modules = np.ndarray, sys.modules


class _MemoryHandler(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("context", ctypes.c_void_p),
        ("functions", ctypes.c_void_p * 4),
    )


def _python_api(name: str, *signature: Any) -> Any:
    return ctypes.PYFUNCTYPE(*signature)((name, ctypes.pythonapi))


def _views(whole: Any, axis: int, mode: int, extents: Shape) -> list[Any]:
    before, start, views = (slice(None),) * axis, 0, []
    for extent in extents:
        views.append(whole[(*before, start if mode & STACK else slice(start, start + extent), ...)])
        start += extent
    return views


class NumPyBackend(Backend):
    name, title = "numpy", "NumPy"
    array_type, int32, int64 = np.ndarray, np.dtype(np.int32), np.dtype(np.int64)
    plain_joins = (np.concatenate, np.stack)

    def glance(self, arrays: Arrays, work: int) -> int:
        for array in arrays:
            if type(array) is not _ndarray and type(array) is not np.memmap:
                return UNSUPPORTED
        work += (arrays[0].nbytes + INPUT_BYTES) * len(arrays)
        return TINY if work < self.tiny_bytes else OK

    def link(self) -> tuple[Any, ...]:
        from halfcat.jit import loader

        module = np._core._multiarray_umath  # type: ignore[attr-defined]
        open_capsule = _python_api(
            "PyCapsule_GetPointer", ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p
        )
        for capsule, positions in ((module._ARRAY_API, _ARRAY_API), (module._UFUNC_API, _UFUNC_API)):
            for name, position in positions.items():
                loader.publish(f"halfcat_{name}", open_capsule(capsule, None)[position])

        control.start()
        functions = tuple(control.core[f"handler_{name}"] for name in ("malloc", "calloc", "realloc", "free"))
        handler = loader.keep_forever(_MemoryHandler(b"halfcat", 1, None, functions))
        new_capsule = _python_api(
            "PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
        )
        capsule = new_capsule(ctypes.addressof(handler), loader.keep_forever(b"mem_handler"), None)
        for name, value in {"handler": capsule, "ndarray": np.ndarray, "memmap": np.memmap}.items():
            loader.publish_object(f"halfcat_numpy_{name}", value)
        loader.publish("halfcat_numpy_cast_name", ctypes.create_string_buffer(b"cast"))
        return ()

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

    def is_resized(self, out: Any) -> bool:
        return False

    def join_itself(self, arrays: Arrays, dim: int, mode: int, dtype: Any, out: Any) -> Any:
        self._refuse_tensors(arrays, "input")
        keywords = {"out": out} if out is not None else {"dtype": dtype} if dtype is not None else {}
        if "numpy.ma" in _modules and out is None and any(map(np.ma.isMaskedArray, arrays)):
            # NumPy's plain joins drop the masks.
            masks = self.join_itself([np.ma.getmaskarray(array) for array in arrays], dim, mode, None, None)
            data = self.join_itself([np.ma.getdata(array) for array in arrays], dim, mode, dtype, None)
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
        return np.concatenate(kept, axis=dim, **keywords)

    def cut_itself(self, whole: Any, axis: int, mode: int, extents: Shape) -> tuple[Any, ...]:
        plain = np.asarray(whole) if type(whole) is np.memmap else whole
        return tuple([view.copy() for view in _views(plain, axis, mode, extents)])

    def fill_pieces(self, out: Arrays, whole: Any, axis: int, mode: int, extents: Shape) -> None:
        self.assign(out, _views(whole, axis, mode, extents))

    def as_array(self, value: Any, dtype: Any = None) -> Any:
        return np.asanyarray(value, dtype)

    def held(self, fill: Any, dtype: Any) -> Any:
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

    def pad_itself(self, array: Any, shape: Shape, box: tuple[slice, ...], fill: Any) -> Any:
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
