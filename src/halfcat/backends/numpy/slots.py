"""The places where NumPy keeps the address of a function, and how each is changed.

float16 loops are replaced by ``PyUFunc_ReplaceLoopBySignature``. ``argmax``, ``argmin`` and ``dot`` are in
the dtype's public ``PyArray_ArrFuncs``, and the loops of ml_dtypes 0.5 in the public ``PyUFunc_Loop1d``.
ml_dtypes 0.7 registers ArrayMethods, which are opaque: ``ufunc._get_strided_loop`` tells a loop's address,
and the words of the method that hold it are its slot.
"""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, Structure, c_int, c_int64, c_void_p, py_object
from typing import Any, NamedTuple

import numpy as np

from halfcat.backends.numpy.internals import api_table, python_api
from halfcat.core.table import words

umath = np._core._multiarray_umath  # type: ignore[attr-defined]

# Positions in the tables of NumPy's C API, and in PyArray_ArrFuncs, which are fixed for NumPy 2.
_REPLACE_LOOP, _GET_ARRFUNCS = 30, 365
_ARRFUNCS = {"argmax": 26, "dot": 27, "argmin": 46}
_NEEDS_GIL = 0xFF

_open_capsule = python_api("PyCapsule_GetPointer", c_void_p, py_object, ctypes.c_char_p)


class Slot(NamedTuple):
    original: int
    #: Makes NumPy call the function at an address.
    write: Callable[[int], Any]
    takes_context: bool = False


class _UFunc(Structure):
    _fields_ = (
        ("header", ctypes.c_char * object.__basicsize__),
        *((name, c_int) for name in ("nin", "nout", "nargs", "identity")),
        ("functions", POINTER(c_int64)),
        ("data", POINTER(c_int64)),
        ("ntypes", c_int),
        *words("name", "types", "doc", "ptr", "obj", "userloops"),
    )


class _UserLoop(Structure):
    _fields_ = (*words("function", "data"), ("types", POINTER(c_int)), *words("next"))


def _words(address: int) -> Any:
    return ctypes.cast(address, POINTER(c_int64))


def _api(table: str, position: int, *signature: Any) -> Any:
    return ctypes.PYFUNCTYPE(*signature)(api_table(table)[position])


def _word_slot(*addresses: int, takes_context: bool = False) -> Slot:
    def write(function: int) -> None:
        for address in addresses:
            _words(address)[0] = function

    return Slot(_words(addresses[0])[0], write, takes_context)


def _struct(ufunc: np.ufunc) -> _UFunc:
    struct = _UFunc.from_address(id(ufunc))
    if (struct.nin, struct.nout, struct.ntypes) != (ufunc.nin, ufunc.nout, ufunc.ntypes):
        raise ValueError("a ufunc's fields are not where halfcat expects them")
    return struct


def builtin_loop(ufunc: np.ufunc, types: str) -> tuple[int, int]:
    """The function and the data of the loop for ``types``, as they are spelled in ``ufunc.types``."""
    struct, position = _struct(ufunc), ufunc.types.index(types)
    return struct.functions[position], struct.data[position] if struct.data else 0


def float16_slot(ufunc: np.ufunc, types: str) -> Slot | None:
    if types not in ufunc.types:
        return None
    numbers = (c_int * ufunc.nargs)(*(np.dtype(char).num for char in types.replace("->", "")))
    replace = _api("_UFUNC_API", _REPLACE_LOOP, c_int, py_object, c_void_p, c_void_p, POINTER(c_void_p))
    return Slot(builtin_loop(ufunc, types)[0], lambda function: replace(ufunc, function, numbers, c_void_p()))


def _user_slot(userloops: dict[int, Any], dtypes: list[np.dtype]) -> Slot | None:
    address = _open_capsule(userloops[dtypes[0].num], None)
    while address:
        loop = _UserLoop.from_address(address)
        if loop.types[: len(dtypes)] == [dtype.num for dtype in dtypes]:
            return _word_slot(address)
        address = loop.next
    return None


def _method_slot(ufunc: Any, dtypes: list[np.dtype]) -> Slot | None:
    try:
        resolved, capsule = ufunc._resolve_dtypes_and_context((*dtypes[: ufunc.nin], *[None] * ufunc.nout))
    except TypeError:
        return None
    if list(resolved) != dtypes:  # NumPy casts the operands to float32
        return None
    ufunc._get_strided_loop(capsule)
    function, context, _, flags = _words(_open_capsule(capsule, b"numpy_1.24_ufunc_call_info"))[:4]
    method = _words(context)[1]
    size = type(ctypes.cast(method, py_object).value).__basicsize__
    found = [address for address in range(method, method + size, 8) if _words(address)[0] == function]
    return _word_slot(*found, takes_context=True) if found and not flags & _NEEDS_GIL else None


def bfloat16_slot(ufunc: np.ufunc, types: str) -> Slot | None:
    """``types`` has "e" for bfloat16."""
    dtypes = [np.dtype("bfloat16" if char == "e" else char) for char in types.replace("->", "")]
    address = _struct(ufunc).userloops
    userloops = ctypes.cast(address, py_object).value if address else {}
    return _user_slot(userloops, dtypes) if dtypes[0].num in userloops else _method_slot(ufunc, dtypes)


def dtype_slot(dtype: np.dtype, name: str) -> Slot:
    return _word_slot(_api("_ARRAY_API", _GET_ARRFUNCS, c_void_p, py_object)(dtype) + 8 * _ARRFUNCS[name])
