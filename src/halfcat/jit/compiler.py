"""Compiles Numba functions to one object file with C entry points."""

from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from numba import types
from numba.core.registry import CPUDispatcher

# No reference counts, no exceptions and no wrappers: the object code needs nothing of Numba's.
_OPTIONS = {
    "nopython": True,
    "_nrt": False,
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "no_rewrites": True,
}


class _Dispatcher(CPUDispatcher):
    def get_call_template(self, args: Any, kws: Any) -> Any:
        """Compile once for each type of argument, not once for each constant that is passed."""
        return super().get_call_template(tuple(types.unliteral(arg) for arg in args), kws)


def compiled(function: Callable[..., Any]) -> Any:
    """Like ``numba.njit``, for functions of integers and struct pointers that cannot raise."""
    return _Dispatcher(function, locals={}, targetoptions=dict(_OPTIONS))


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
    bodies, entry_points = [], []
    for name, function in exports.items():
        signature = (types.int64,) * function.py_func.__code__.co_argcount
        function.compile(signature)
        result = function.overloads[signature]
        bodies.append(result.library.get_llvm_str())
        entry_points.append(_entry_point(name, result.fndesc.mangled_name, len(signature)))
    module, *others = (llvm.parse_assembly(text) for text in (*bodies, *entry_points))
    for other in others:
        other.triple, other.data_layout = module.triple, module.data_layout
        module.link_in(other)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in exports:
            value.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_object(module)
