"""Compiles Python functions, through Numba's front end, to one object file with C entry points.

``numba.njit`` optimises and emits each function again for every caller above it. Here each is only
typed and lowered, and LLVM sees the whole unit once, which halves the wait for a first call.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils, typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase, Flags, compile_extra
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from halfcat.jit.elf import lay_out
from halfcat.jit.target import target_machine
from halfcat.jit.unit import Unit

# Numba's pipeline without the passes for arrays, closures and constants, which this code does not use.
_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.IRLegalization,
    typed_passes.AnnotateTypes,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)
#: The IR of every function lowered so far, by its symbol.
_definitions: dict[str, list[str]] = {}


class _Pipeline(CompilerBase):
    def define_pipelines(self) -> list[PassManager]:
        pipeline = PassManager("halfcat")
        for step in _PASSES:
            pipeline.add_pass(step)
        pipeline.finalize()
        return [pipeline]


class _Collector(JITCodeLibrary):
    """A library that keeps what it is given as text."""

    def __init__(self, name: str) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)
        self.texts: list[str] = []

    def add_ir_module(self, module: ir.Module) -> None:
        self.texts.append(str(module))

    def add_linking_library(self, library: JITCodeLibrary) -> None:
        self.texts.append(library.get_llvm_str())


@cache
def _lowered(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    flags, library = Flags(), _Collector(function.__name__)
    # No reference counts, exceptions or wrappers: the object code needs nothing of Numba's at run time.
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.nrt, flags.error_model = False, "numpy"
    contexts = cpu_target.typing_context, cpu_target.target_context
    result = compile_extra(*contexts, function, arguments, None, flags, {}, library, _Pipeline)
    _definitions[result.fndesc.mangled_name] = library.texts
    return result


def compiled(function: Callable[..., Any], name: str = "") -> Any:
    """Make a function of integers and struct pointers, which cannot raise, callable from compiled code.

    The functions of a unit need a ``name`` each if one ``def`` has made several.
    """
    if name:
        function.__name__ = function.__qualname__ = name

    def typer(typing_context: Any, *args: Any) -> Any:
        arguments = tuple(map(types.unliteral, args))
        callee = _lowered(function, arguments)

        def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
            unpacked = cgutils.unpack_tuple(builder, values[0])
            return context.call_internal_no_propagate(builder, callee.fndesc, callee.signature, unpacked)[1]

        return callee.signature.return_type(types.StarArgTuple.from_types(arguments)), lower

    typer.__name__ = function.__name__
    callable_ = intrinsic(typer)
    callable_.python_function = function
    return callable_


def _entry_point(name: str, inner: str, arity: int) -> str:
    """A C function that calls ``inner`` by Numba's convention (result slot, exception slot, arguments)."""
    arguments = [f"i64 %a{i}" for i in range(arity)]
    call = f'i32 @"{inner}"({", ".join(["ptr %result", "ptr %error", *arguments])})'
    return f"""
        declare {call}
        define i64 @"{name}"({", ".join(arguments)}) {{
            %result = alloca i64
            %error = alloca ptr
            call {call}
            %value = load i64, ptr %result
            ret i64 %value
        }}"""


def emit(exports: dict[str, Any], machine: llvm.TargetMachine) -> bytes:
    """Return object code that defines each name as a C function of int64 arguments and result."""
    module = llvm.parse_assembly("")
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    pending, seen = [], set()
    for name, export in exports.items():
        arity = export.python_function.__code__.co_argcount
        inner = _lowered(export.python_function, (types.int64,) * arity).fndesc.mangled_name
        pending.append(_entry_point(name, inner, arity))
    while pending:
        text = pending.pop()
        if text not in seen:
            seen.add(text)
            part = llvm.parse_assembly(text)
            part.triple, part.data_layout = module.triple, module.data_layout
            pending += [text for function in part.functions for text in _definitions.get(function.name, ())]
            module.link_in(part)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in exports:
            value.linkage = "internal"
    # Vectors are written out where they are wanted; the other loops are short, and grow slower unrolled.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    return machine.emit_object(module)


def compile_unit(unit: Unit) -> bytes:
    """The unit's ``Image``, as the cache stores it."""
    functions = getattr(import_module(unit.module), unit.function)(*unit.parameters)
    exports = {f"entry.{function.__name__}": function for function in functions}  # no C function is so named
    symbols = {function.__name__: symbol for symbol, function in exports.items()}
    return lay_out(emit(exports, target_machine()), symbols).to_bytes()
