"""What compiled code calls outside itself: symbols, C functions, atomics, libc and CPython."""

import ctypes
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from halfcat.jit.structs import WORD, Pointer, on_stack, pointer_to, primitive

#: Bytes before the first field of any Python object.
OBJECT_HEADER = object.__basicsize__


def symbol(name: str, ctype: Any = None) -> Any:
    """A function that gives the address published as ``name``, as a pointer to ``ctype`` if given."""

    def build(builder: ir.IRBuilder) -> ir.Value:
        known = builder.module.globals.get(name)
        return builder.ptrtoint(known or ir.GlobalVariable(builder.module, ir.IntType(8), name), WORD)

    return primitive(build, Pointer(ctype) if ctype else types.int64)


def extern(name: str, result_bits: int = 64) -> Any:
    """The C function ``name``, which takes at most eight integers or pointers."""

    def build(builder: ir.IRBuilder, *args: ir.Value) -> ir.Value:
        prototype = ir.FunctionType(ir.IntType(result_bits), [WORD] * len(args))
        return builder.sext(
            builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), args), WORD
        )

    return primitive(build)


@primitive
def call(builder: ir.IRBuilder, function: ir.Value, *args: ir.Value) -> ir.Value:
    """Call the C function at an address."""
    prototype = ir.FunctionType(WORD, [WORD] * len(args))
    return builder.call(builder.inttoptr(function, prototype.as_pointer()), args)


def _word(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, WORD.as_pointer())


def _atomic(operation: str) -> Any:
    return primitive(lambda b, address, value: b.atomic_rmw(operation, _word(b, address), value, "seq_cst"))


# Each takes the address of a word (declare the field as an array) and returns the value it held.
atomic_add, atomic_or, atomic_swap = _atomic("add"), _atomic("or"), _atomic("xchg")
atomic_load = primitive(lambda builder, address: builder.load_atomic(_word(builder, address), "seq_cst", 8))


@primitive
def compare_and_swap(builder: ir.IRBuilder, address: ir.Value, old: ir.Value, new: ir.Value) -> ir.Value:
    """Store ``new`` if the word is ``old``. Nonzero if it was."""
    return builder.zext(
        builder.extract_value(builder.cmpxchg(_word(builder, address), old, new, "seq_cst"), 1), WORD
    )


@primitive
def fence(builder: ir.IRBuilder) -> None:
    """Order all earlier stores, streaming ones too, before all later ones."""
    builder.fence("seq_cst")


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Start loading a cache line. Any address is harmless."""
    small, pointer = ir.IntType(32), ir.IntType(8).as_pointer()
    prototype = ir.FunctionType(ir.VoidType(), [pointer, small, small, small])
    function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, pointer), small(0), small(3), small(1)])


prefetch = primitive(emit_prefetch)

# Numba's min, max, // and conditionals compile to functions or branches; each of these is one instruction.
imin = primitive(lambda builder, a, b: builder.select(builder.icmp_signed("<", a, b), a, b))
imax = primitive(lambda builder, a, b: builder.select(builder.icmp_signed(">", a, b), a, b))
select = primitive(lambda builder, test, a, b: builder.select(builder.trunc(test, ir.IntType(1)), a, b))
udiv = primitive(lambda builder, a, b: builder.udiv(a, b))
ceil_div = primitive(lambda builder, a, b: builder.udiv(builder.add(a, builder.sub(b, WORD(1))), b))


@primitive
def floor_power_of_two(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return builder.lshr(WORD(1 << 63), builder.ctlz(value, ir.IntType(1)(0)))


malloc, free = extern("malloc"), extern("free")
memcpy, memset = extern("memcpy"), extern("memset")
new_word = on_stack(ctypes.c_int64)


class PyObject(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_uint8 * (OBJECT_HEADER - 8)), ("type", ctypes.c_int64))


class PyTuple(ctypes.Structure):
    _fields_ = (
        ("header", PyObject),
        ("size", ctypes.c_int64),
        ("cached", ctypes.c_uint8 * (tuple.__basicsize__ - OBJECT_HEADER - 8)),
        ("items", ctypes.c_int64 * 0),
    )


as_object, as_tuple = pointer_to(PyObject), pointer_to(PyTuple)
none, int_type = symbol("_Py_NoneStruct"), symbol("PyLong_Type")
incref, decref = extern("Py_IncRef"), extern("Py_DecRef")
box, unbox = extern("PyLong_FromSsize_t"), extern("PyLong_AsSsize_t")
new_tuple, to_tuple = extern("PyTuple_New"), extern("PySequence_Tuple")
dict_item = extern("PyDict_GetItem")
call_with_nothing, call_with = extern("PyObject_CallNoArgs"), extern("PyObject_CallOneArg")
is_true = extern("PyObject_IsTrue", 32)
no_memory, clear_error = extern("PyErr_NoMemory"), extern("PyErr_Clear")
error_is_set = extern("PyErr_Occurred")
release_gil, acquire_gil = extern("PyEval_SaveThread"), extern("PyEval_RestoreThread")
