"""The machine that code is compiled for."""

import os
from functools import cache

import llvmlite.binding as llvm

CHECKS_BOUNDS = os.environ.get("NUMBA_BOUNDSCHECK") == "1"


@cache
def cpu() -> tuple[str, str]:
    """The CPU's name and features, which Numba's variables override as they do for Numba."""
    name = os.environ.get("NUMBA_CPU_NAME", llvm.get_host_cpu_name())
    features = "" if name.lower() == "generic" else llvm.get_host_cpu_features().flatten()
    return name, os.environ.get("NUMBA_CPU_FEATURES", features)


def triple() -> str:
    return llvm.get_process_triple()


def environment() -> dict[str, str]:
    """The variables that give another process this target."""
    name, features = cpu()
    return {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "NUMBA_BOUNDSCHECK": f"{CHECKS_BOUNDS:d}"}


def target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(triple())
    name, features = cpu()
    reloc = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(name, features, reloc=reloc, jit=True)
