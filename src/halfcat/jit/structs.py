"""C structs in compiled code: a ctypes declaration gives Numba named fields at a raw address.

``pointer_to(Piece)(address).extent`` loads a field and assigning to it stores. Integers of any width
read as int64. A field that is an array or a pointer is indexed as in C. With ``NUMBA_BOUNDSCHECK=1``, an
index outside an array of fixed length, in a struct or on the stack, ends the process.
"""

import ctypes
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, imputils
from numba.core.typing import templates
from numba.extending import intrinsic, models, register_model

from halfcat.jit.target import CHECKS_BOUNDS

WORD = ir.IntType(64)


class Pointer(types.Type):
    """The address of values of a ctypes type: of ``length`` of them, if that is known and is checked."""

    def __init__(self, target: Any, length: int = 0) -> None:
        self.target, self.length = target, length if CHECKS_BOUNDS else 0
        super().__init__(f"{target.__module__}.{target.__name__}[{self.length or ''}]")

    def unify(self, context: Any, other: Any) -> "Pointer | None":
        return Pointer(self.target) if isinstance(other, Pointer) and other.target is self.target else None


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: Pointer) -> None:
        super().__init__(manager, pointer, WORD)


def _is_inline(ctype: Any) -> bool:
    return issubclass(ctype, ctypes.Structure | ctypes.Array)


def _numba_type(ctype: Any) -> Any:
    if issubclass(ctype, ctypes.Structure):
        return Pointer(ctype)
    if issubclass(ctype, ctypes.Array | ctypes._Pointer):
        return Pointer(ctype._type_, getattr(ctype, "_length_", 0))
    return types.int64


def _slot(builder: ir.IRBuilder, address: ir.Value, ctype: Any) -> ir.Value:
    return builder.inttoptr(address, ir.IntType(8 * ctypes.sizeof(ctype)).as_pointer())


def _load(builder: ir.IRBuilder, address: ir.Value, ctype: Any) -> ir.Value:
    if _is_inline(ctype):
        return address
    value = builder.load(_slot(builder, address, ctype))
    signed = ctype in (ctypes.c_int8, ctypes.c_int16, ctypes.c_int32)
    return builder.sext(value, WORD) if signed else builder.zext(value, WORD)


def _store(builder: ir.IRBuilder, address: ir.Value, ctype: Any, value: ir.Value) -> None:
    slot = _slot(builder, address, ctype)
    builder.store(builder.trunc(builder.zext(value, WORD), slot.type.pointee), slot)


def _field(builder: ir.IRBuilder, pointer: Pointer, address: ir.Value, name: str) -> tuple[ir.Value, Any]:
    offset = getattr(pointer.target, name).offset
    return builder.add(address, WORD(offset)), dict(pointer.target._fields_)[name]


def _item(builder: ir.IRBuilder, pointer: Pointer, address: ir.Value, i: ir.Value) -> tuple[ir.Value, Any]:
    if pointer.length:
        with builder.if_then(builder.icmp_unsigned(">=", i, WORD(pointer.length)), likely=False):
            builder.call(
                cgutils.get_or_insert_function(builder.module, ir.FunctionType(WORD, []), "abort"), []
            )
    return builder.add(address, builder.mul(i, WORD(ctypes.sizeof(pointer.target)))), pointer.target


@templates.infer_getattr
class _Fields(templates.AttributeTemplate):
    key = Pointer

    def generic_resolve(self, pointer: Pointer, name: str) -> Any:
        return _numba_type(dict(pointer.target._fields_)[name])


@templates.infer_global(operator.getitem)
class _GetItem(templates.AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> Any:
        if isinstance(args[0], Pointer):
            return _numba_type(args[0].target)(args[0], types.int64)


@templates.infer_global(operator.setitem)
class _SetItem(templates.AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> Any:
        if isinstance(args[0], Pointer):
            return types.none(args[0], types.int64, types.int64)


@imputils.lower_getattr_generic(Pointer)
def _get_field(context: Any, builder: ir.IRBuilder, pointer: Pointer, address: ir.Value, name: str) -> Any:
    return _load(builder, *_field(builder, pointer, address, name))


@imputils.lower_setattr_generic(Pointer)
def _set_field(context: Any, builder: ir.IRBuilder, signature: Any, args: Any, name: str) -> None:
    _store(builder, *_field(builder, signature.args[0], args[0], name), args[1])


@imputils.lower_builtin(operator.getitem, Pointer, types.int64)
def _get_item(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
    return _load(builder, *_item(builder, signature.args[0], *args))


@imputils.lower_builtin(operator.setitem, Pointer, types.int64, types.int64)
def _set_item(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
    _store(builder, *_item(builder, signature.args[0], *args[:2]), args[2])


@imputils.lower_cast(Pointer, Pointer)
@imputils.lower_cast(types.Integer, Pointer)
def _from_address(context: Any, builder: ir.IRBuilder, integer: Any, pointer: Pointer, address: Any) -> Any:
    """Lets an address be assigned to a pointer field."""
    return address


def primitive(build: Callable[..., Any], returns: Any = types.int64) -> Any:
    """Make ``build(builder, *words)``, which writes LLVM instructions, callable from compiled code.

    Integers, booleans and pointers all arrive as int64 values.
    """

    def typer(typing_context: Any, *args: Any) -> Any:
        def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
            words = [builder.zext(word, WORD) for word in cgutils.unpack_tuple(builder, values[0])]
            result = build(builder, *words)
            return WORD(0) if result is None else result

        return returns(types.StarArgTuple.from_types([types.unliteral(arg) for arg in args])), lower

    return intrinsic(typer)


def pointer_to(ctype: Any) -> Any:
    """A cast from an address to a pointer to ``ctype``."""
    return primitive(lambda builder, address: address, Pointer(ctype))


def on_stack(ctype: Any, count: int = 1) -> Any:
    """A function that gives a pointer to uninitialised room in its caller's frame."""

    def build(builder: ir.IRBuilder) -> ir.Value:
        with builder.goto_entry_block():
            room = builder.alloca(ir.IntType(8), size=ctypes.sizeof(ctype) * count)
        room.align = 64
        return builder.ptrtoint(room, WORD)

    return primitive(build, Pointer(ctype, count))


address_of = primitive(lambda builder, pointer: pointer)
words_at = pointer_to(ctypes.c_int64)
#: Keeps the function that calls it out of its own callers, so that a hot loop has the registers to itself.
never_inline = primitive(lambda builder: builder.function.attributes.add("noinline"))
