"""The operation behind an optimizer's step. Its caller holds the fallback."""

import ctypes
from functools import cache
from itertools import count

from halfcat import dispatch
from halfcat.backends.base import Backend
from halfcat.core.status import MODE_ACTIVE, OK, UNSUPPORTED
from halfcat.dispatch import Arguments
from halfcat.jit.unit import Unit
from halfcat.kernels.optim.rules import RULES, Variant
from halfcat.kernels.optim.state import NO_KERNEL, KernelInfo
from halfcat.ops.math import SORT, KernelOperation, MathBuiltin

_PACKAGE = "halfcat.kernels.optim"
_kernels: dict[int, tuple[Variant, KernelInfo]] = {}
_slots = count()


@cache
def kernel_info(variant: Variant) -> int:
    """The address of a variant's ``KernelInfo``, which lives as long as the process."""
    slot, rule = next(_slots), RULES[variant.rule]
    info = KernelInfo(
        0, slot, variant.kind, variant.grad_kind, rule.has_first, rule.has_second, variant.rowwise
    )
    _kernels[slot] = variant, info
    return ctypes.addressof(info)


class _Step(KernelOperation):
    """The arguments are ``Update`` tuples. ``kernels.optim.step`` has the result."""

    builtin = MathBuiltin(
        Unit(f"{_PACKAGE}.step", "step_unit"), (SORT, Unit(f"{_PACKAGE}.step", "tasks_unit"))
    )

    def precheck(self, backend: Backend, args: Arguments) -> int:
        if not all(update.weight.is_cpu and NO_KERNEL not in update.variant for update in args):
            return UNSUPPORTED
        return MODE_ACTIVE if backend.defers_loading() else OK

    def load_kernel(self, slot: int, wait: bool) -> int:
        variant, info = _kernels[slot]
        wanted = Unit(f"{_PACKAGE}.rows", "update_unit", tuple(variant))

        def link() -> None:
            from halfcat.jit import loader

            (info.address,) = loader.link(wanted).values()

        return dispatch.load(lambda: [wanted], link, wait)


STEP = _Step(0)
