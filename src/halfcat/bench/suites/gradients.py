"""The joins of tensors that require gradients, forward plus backward."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from halfcat.bench.inputs import torch
from halfcat.bench.measure import Call, Case, Contest, Settings, Target
from halfcat.bench.suites.joins import case_of, contest, hosted
from halfcat.bench.workloads import workloads

TARGETS = (Target("against torch", 1), Target("worst case", 0.9, combine=min))


def _step(forward: Call, inputs: list[Any], grad: Any) -> Any:
    result = forward()
    return [result, *torch.autograd.grad(result, inputs, grad)]


def with_backward(plain: Contest, inputs: list[Any]) -> Contest:
    name, peer = next(iter(plain.peers.items()))
    step = partial(_step, inputs=inputs, grad=peer().detach())
    return Contest("torch", partial(step, plain.ours), {name: partial(step, peer)})


def cases(settings: Settings) -> Iterator[Case]:
    for regime, work in workloads(settings) if torch else ():
        if work.inputs[0].dtype.kind == "f":
            inputs = [tensor.requires_grad_() for tensor in hosted("torch", work)]
            yield case_of(regime, work, [with_backward(contest("torch", work, inputs), inputs)])
