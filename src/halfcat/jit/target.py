"""The machine that code is compiled for. LLVM is imported only by the functions that ask it."""

import os
import sys
from functools import cache
from itertools import takewhile
from typing import Any

CHECKS_BOUNDS = os.environ.get("NUMBA_BOUNDSCHECK") == "1"
# The lines of /proc/cpuinfo that tell one CPU from another, on x86 and on Arm.
_CPUINFO_KEYS = ("vendor_id", "cpu family", "model", "flags", "CPU ", "Features")


@cache
def cpu() -> tuple[str, str]:
    """The CPU's name and features, which Numba's variables override as they do for Numba."""
    import llvmlite.binding as llvm

    name = os.environ.get("NUMBA_CPU_NAME", llvm.get_host_cpu_name())
    features = "" if name.lower() == "generic" else llvm.get_host_cpu_features().flatten()
    return name, os.environ.get("NUMBA_CPU_FEATURES", features)


def fingerprint() -> list[Any] | None:
    """All that ``environment`` depends on, if the system says what the CPU is."""
    try:
        with open("/proc/cpuinfo") as file:
            lines = [line for line in takewhile(str.strip, file) if line.startswith(_CPUINFO_KEYS)]
    except OSError:
        return None
    variables = [os.environ.get(name) for name in ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES")]
    return [os.uname().machine, lines, variables, CHECKS_BOUNDS] if lines else None


def environment() -> dict[str, str]:
    """The variables that give another process this target."""
    name, features = cpu()
    return {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "NUMBA_BOUNDSCHECK": f"{CHECKS_BOUNDS:d}"}


def triple() -> str:
    """Object files are ELF on every system. With at most eight arguments, macOS calls as Linux does."""
    import llvmlite.binding as llvm

    return f"{llvm.get_process_triple().partition('-')[0]}-unknown-linux-gnu"


def target_machine() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name, features = cpu()
    if sys.platform == "darwin" and not triple().startswith("x86"):
        features += ",+reserve-x18"  # which macOS may overwrite at any time
    target = llvm.Target.from_triple(triple())
    return target.create_target_machine(name, features, reloc="pic", codemodel="small")
