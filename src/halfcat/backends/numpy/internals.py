"""All that halfcat knows of NumPy's C structs and API tables, and the probe that checks it."""

import ctypes
import sys
from ctypes import POINTER, Structure, c_int32, c_int64, c_uint8
from typing import Any

import numpy as np

from halfcat.core.table import words
from halfcat.errors import KernelsUnavailable

#: Positions in the tables of NumPy's C API, which are fixed within an ABI version.
ABI_VERSION = 0x02000000
_ARRAY_API = {"PyArray_DescrFromType": 45, "PyArray_NewFromDescr": 94, "PyDataMem_SetHandler": 304}
_UFUNC_API = {"PyUFunc_GiveFloatingpointErrors": 46}
_VERSION_FUNCTION, _ARRAY_TYPE = 0, 2

SWAPPED = ord(">" if sys.byteorder == "little" else "<")
WRITEABLE = 0x400
_HEADER: tuple[Any, ...] = (("counts", c_uint8 * (object.__basicsize__ - 8)), *words("type"))


class Descr(Structure):
    _fields_ = (
        *_HEADER,
        *words("scalar_type"),
        *((name, c_uint8) for name in ("kind", "char", "byte_order", "unused")),
        ("number", c_int32),
        *words("flags", "width", "alignment", "metadata"),
    )


class Array(Structure):
    _fields_ = (
        *_HEADER,
        *words("data"),
        ("rank", c_int32),
        ("sizes", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        *words("base"),
        ("descr", POINTER(Descr)),
        ("flags", c_int32),
    )


class MemoryHandler(Structure):
    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", c_uint8),
        ("context", ctypes.c_void_p),
        ("functions", ctypes.c_void_p * 4),
    )


def python_api(name: str, *signature: Any) -> Any:
    return ctypes.PYFUNCTYPE(*signature)((name, ctypes.pythonapi))


def api_table(name: str) -> Any:
    """``_ARRAY_API`` or ``_UFUNC_API``, as a C array of addresses."""
    capsule = getattr(np._core._multiarray_umath, name)  # type: ignore[attr-defined]
    signature = POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p
    return python_api("PyCapsule_GetPointer", *signature)(capsule, None)


def _reads_rightly(array: np.ndarray) -> bool:
    """No pointer is followed before the words around it have been found in their places."""
    seen, dtype = Array.from_address(id(array)), array.dtype
    descr = ctypes.cast(seen.descr, ctypes.c_void_p).value
    fields = seen.type, seen.data, seen.rank, seen.base, descr, bool(seen.flags & WRITEABLE)
    base = 0 if array.base is None else id(array.base)
    if fields != (id(np.ndarray), array.ctypes.data, array.ndim, base, id(dtype), array.flags.writeable):
        return False
    geometry = tuple(seen.sizes[: array.ndim]), tuple(seen.strides[: array.ndim])
    descr = seen.descr[0]
    details = descr.number, descr.byte_order == SWAPPED, bool(descr.metadata)
    return (*geometry, *details) == (
        array.shape,
        array.strides,
        dtype.num,
        not dtype.isnative,
        bool(dtype.metadata),
    )


def probe() -> dict[str, int]:
    """The addresses of the API functions that compiled code calls, if the structs are as declared here."""
    with KernelsUnavailable.instead_of_errors(f"NumPy {np.__version__} failed halfcat's probe"):
        arrays, ufuncs = api_table("_ARRAY_API"), api_table("_UFUNC_API")
        version = ctypes.CFUNCTYPE(ctypes.c_uint)(arrays[_VERSION_FUNCTION])()
        samples: tuple[np.ndarray, ...] = (
            np.zeros((5, 7, 3), np.float16)[::-2, 1:],
            np.zeros(3, np.dtype(np.int32).newbyteorder()),
            np.broadcast_to(np.zeros(1, np.dtype(float, metadata={"unit": "m"})), (2, 4)),
        )
        if version != ABI_VERSION or arrays[_ARRAY_TYPE] != id(np.ndarray):
            raise ValueError(f"its C API has version {version:#x}")
        if not all(map(_reads_rightly, samples)):
            raise ValueError("an array's fields are not where halfcat expects them")
    tables = (arrays, _ARRAY_API), (ufuncs, _UFUNC_API)
    return {name: table[position] for table, positions in tables for name, position in positions.items()}
