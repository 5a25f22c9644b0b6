"""What the optimizers share: the step, float32 state that survives loading, and loss scaling."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from halfcat.backends.torch.backend import HALVES, TORCH
from halfcat.errors import ShapeError
from halfcat.kernels.optim.rules import RULES, Coefficients
from halfcat.kernels.optim.state import Update
from halfcat.ops.copy import empty
from halfcat.optim.gradients import SparseAccumulation, merge_sparse, rows_and_values
from halfcat.optim.updates import carry_out, select_kernel, state_dtype

Tensor = torch.Tensor
Group = dict[str, Any]
State = dict[str, Any]
#: A group's seed is the state of a linear congruential generator modulo 2^63, with Knuth's multiplier.
_MULTIPLIER, _SEEDS = 6364136223846793005, 1 << 63


@dataclass
class _Saved:
    """Hides a parameter's state from ``Optimizer.load_state_dict``, which would cast it to half."""

    state: State


def _new_seed() -> int:
    """Replicas must round alike to stay equal, however each process has seeded torch."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return 0
    return int(torch.randint(_SEEDS - 1, (), device="cpu"))


def _next_key(group: Group) -> int:
    """A random int32."""
    seed = _new_seed() if group["seed"] is None else group["seed"]
    group["seed"] = seed = (seed * _MULTIPLIER + 1) % _SEEDS
    return (seed >> 31) - (1 << 31)


def _is_rowwise(param: Tensor, group: Group) -> bool:
    return bool(group.get("rowwise")) and param.ndim > 1


def can_update(param: Tensor) -> bool:
    """A DTensor's slices are copies, so writing to them would not change it."""
    is_plain = type(param).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_plain and param.is_floating_point() and param.layout == torch.strided


def _refusal(param: Tensor, name: str) -> ValueError:
    return ValueError(
        f"{name} is a {type(param).__name__} of dtype {param.dtype} and layout {param.layout}, "
        "but a dense tensor of real floats, with memory of its own, is needed"
    )


class Optimizer(torch.optim.Optimizer, ABC):
    #: torch's keys for the first and the second moment.
    _moment_keys: ClassVar[tuple[str, str]]

    def __init__(self, params: Any, checked: torch.optim.Optimizer, **options: Any) -> None:
        """``checked`` is torch's optimizer, with no parameters, which has checked its arguments."""
        if checked.defaults.get("differentiable"):
            raise ValueError("differentiable=True is not supported: hc.optim records no gradients of a step")
        self._accumulation = SparseAccumulation()
        super().__init__(params, {**checked.defaults, **options, "seed": None})

    @abstractmethod
    def _rule(self, group: Group, state: State, scale: float) -> tuple[str, Coefficients]:
        """The name of the rule and its numbers, for the step that follows ``state``."""

    def _moving_rows(self, param: Tensor, state: State, rule: str, values: Tensor) -> Tensor | None:
        """The rows that the rule updates even where a sparse gradient has no entry."""
        return None

    @abstractmethod
    def _finish(self, updates: list[Update], states: list[State], moving: Sequence[Tensor | None]) -> None:
        """Note that the updates have been written. ``moving`` is what ``carry_out`` returned."""

    def _shape(self, param: Tensor, group: Group, key: str) -> torch.Size:
        return param.shape[:1] if key == self._moment_keys[1] and _is_rowwise(param, group) else param.shape

    def _check_shape(self, param: Tensor, group: Group, key: str, moment: Tensor) -> None:
        if moment.shape != (needed := self._shape(param, group, key)):
            raise ShapeError(
                f"the state's {key} has shape {tuple(moment.shape)}, but a parameter of shape "
                f"{tuple(param.shape)} needs {tuple(needed)}"
            )

    def _new_moment(self, param: Tensor, group: Group, key: str) -> Tensor:
        """Uninitialised. halfcat's memory is on huge pages, where scattered rows are reached sooner."""
        shape, dtype = self._shape(param, group, key), state_dtype(param)
        with torch.inference_mode(False):  # later steps may be outside the mode, and read its version
            return empty(TORCH, shape, dtype) if param.is_cpu else param.new_empty(shape, dtype=dtype)

    def _moment(self, param: Tensor, group: Group, state: State, key: str) -> Tensor:
        if (moment := state.get(key)) is None:
            start = group.get("initial_accumulator_value", 0)
            moment = state[key] = self._new_moment(param, group, key).fill_(start)
        elif moment.shape != param.shape:
            self._check_shape(param, group, key, moment)
        return moment

    def _params(self) -> Iterator[Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        for i, param in enumerate(param_group["params"]):
            if param.requires_grad and not can_update(param):
                self.param_groups.pop()
                raise _refusal(param, f"parameter {i}")
        rounds = param_group["stochastic_rounding"] and any(p.dtype in HALVES for p in param_group["params"])
        if rounds and param_group["seed"] is None:
            param_group["seed"] = _new_seed()
        self._accumulation.include(param_group["params"])

    @torch.compiler.disable
    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._accumulation.include(self._params())  # some may have been cast or unfrozen since

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """If so, ``GradScaler.step`` leaves the unscaling to ``step``. It refuses to unscale float16 itself.

        It reads this just before it coalesces the sparse float16 gradients, which torch would sum in float16.
        """
        halves = [param for param in self._params() if param.dtype == torch.float16]
        merge_sparse(halves)
        return bool(halves)

    def _plan(self, param: Tensor, grad: Tensor, group: Group, state: State, scale: float) -> Update:
        if not can_update(param):
            raise _refusal(param, "a parameter with a gradient")
        rule, coefficients = self._rule(group, state, -scale if group["maximize"] else scale)
        decays, rowwise = coefficients.weight_decay != 0, _is_rowwise(param, group)
        rows, values = rows_and_values(grad, rowwise)
        if decays and rows is not None:
            raise RuntimeError("weight_decay option is not compatible with sparse gradients")
        kernel, variant = select_kernel(
            rule, param.dtype, values.dtype, decays, rowwise, group["stochastic_rounding"]
        )
        moving = None if rows is None else self._moving_rows(param, state, rule, values)
        _, has_first, has_second = RULES[rule]
        first = self._moment(param, group, state, self._moment_keys[0]) if has_first else None
        second = self._moment(param, group, state, self._moment_keys[1]) if has_second else None
        key = _next_key(group) if variant.stochastic else 0
        return Update(kernel, variant, coefficients, key, param, values, rows, moving, first, second)

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. If it raises, no weight or state has changed."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # GradScaler sets these two attributes around the call.
        if getattr(self, "found_inf", 0):
            return loss
        grad_scale = getattr(self, "grad_scale", None)
        scale = 1.0 if grad_scale is None else 1 / float(grad_scale)
        # Groups and states are copied, and are kept only once the updates have been written.
        groups, states, updates = [{**group} for group in self.param_groups], [], []
        for group in groups:
            for param in group["params"]:
                if (grad := param.grad) is not None:
                    states.append({**self.state.get(param, {})})
                    updates.append(self._plan(param, grad, group, states[-1], scale))
        if updates:
            self._finish(updates, states, carry_out(tuple(updates)))
        for update, state in zip(updates, states, strict=True):
            if state:
                self.state[update.weight].update(state)
        for group, copy in zip(self.param_groups, groups, strict=True):
            group["seed"] = copy["seed"]
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this optimizer's state, or that of torch's optimizer of the same name. It stays float32."""

        def hide(optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
            ids = {i for group in saved["param_groups"] for i in group["params"]}
            states = {i: _Saved(state) if i in ids else state for i, state in saved["state"].items()}
            return {**saved, "state": states}

        with self.register_load_state_dict_pre_hook(hide):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """``load_state_dict`` ends here, and so does unpickling."""
        for group, present in zip(state["param_groups"], getattr(self, "param_groups", ()), strict=False):
            group.update({**present, **group})  # torch's optimizers lack some of the options
            for param in group["params"]:
                if isinstance(saved := state["state"].get(param), _Saved):
                    items = saved.state.items()
                    state["state"][param] = {key: self._loaded(param, group, key, x) for key, x in items}
        super().__setstate__(state)
        self._accumulation = SparseAccumulation()
        self._accumulation.include(self._params())

    def _loaded(self, param: Tensor, group: Group, key: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if key not in self._moment_keys:
            return value.clone()
        moment, value = self._new_moment(param, group, key), value.detach()
        if value.is_sparse:
            value = value.to(moment.dtype).to_dense()
        if value.shape == param.shape != moment.shape:
            value = value.flatten(1).mean(1, dtype=moment.dtype)
        self._check_shape(param, group, key, value)
        return moment.copy_(value)
