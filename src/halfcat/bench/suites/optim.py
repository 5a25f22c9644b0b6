"""``hc.optim`` on half tables against torch's optimizers on float32 ones: a step, and a whole training step."""

import warnings
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any

import numpy as np

import halfcat as hc
from halfcat.bench.inputs import torch
from halfcat.bench.measure import Case, Contest, Settings, Target

TARGETS = (
    Target("step against torch in float32", 8, lambda row: row.group.startswith("step")),
    Target("the worst step", 3, lambda row: row.group.startswith("step"), combine=min),
    Target("whole training step", 3, lambda row: row.group.startswith("training")),
)
#: The fields of ``recommender.Sizes``.
_SIZES = [(26, 100_000, 64, 2048, 1), (4, 20_000, 16, 256, 4)]
_MORE_SIZES = [(26, 100_000, 64, 2048, 10), (1, 2_000_000, 128, 8192, 8), (2, 30_000, 300, 4096, 1)]
_OPTIMIZERS: list[tuple[str, str, dict[str, Any]]] = [
    ("Adagrad", "float16", {"lr": 0.01, "eps": 1e-3}),
    ("SparseAdam", "bfloat16", {"lr": 0.001, "eps": 1e-3}),
    ("SGD", "float16", {"lr": 1e-4}),
    ("SGD", "bfloat16", {"lr": 1e-5, "momentum": 0.9}),
]
#: Batches that are used in turn, so that a step does not find its rows in the cache.
BATCHES = 4


def _calls(sizes: Any, dtype: Any, kind: Any, options: dict[str, Any], seed: int) -> list[Callable[[], Any]]:
    """A step on ready gradients, and a whole training step. Both return the first table."""
    from halfcat.bench.recommender import Recommender, draw_ids, train_step

    model, generator = Recommender(sizes, dtype), torch.Generator().manual_seed(seed)
    weights, clicks = [*model.tables.parameters()], torch.rand(sizes.batch, generator=generator).round()
    optimizers = [kind(weights, **options), torch.optim.SGD(model.head.parameters(), 1e-6)]
    batches, gradients = [draw_ids(sizes, generator) for _ in range(BATCHES)], []
    for ids in batches:
        model.zero_grad()
        train_step(model, [], ids, clicks)
        gradients.append([weight.grad for weight in weights])
    next_ids, next_gradients = cycle(batches).__next__, cycle(gradients).__next__

    def step() -> Any:
        for weight, grad in zip(weights, next_gradients(), strict=True):
            weight.grad = grad
        optimizers[0].step()
        return weights[0]

    return [step, lambda: train_step(model, optimizers, next_ids(), clicks)]


def _weights_agree(ours: Any, theirs: Any) -> bool:
    return torch.allclose(ours.float(), theirs, rtol=torch.finfo(ours.dtype).eps, atol=1e-4)


def cases(settings: Settings) -> Iterator[Case]:
    if not torch:
        return
    from halfcat.bench.recommender import Sizes

    warnings.filterwarnings("ignore", "Sparse invariant checks")  # from torch's Adagrad
    rng = np.random.default_rng(settings.seed)
    for numbers in _SIZES if settings.quick else _SIZES + _MORE_SIZES:
        scales = [1] * 5 if settings.seed is None else rng.uniform(0.3, 1.2, 5)
        sizes = Sizes(*(max(int(number * scale), 1) for number, scale in zip(numbers, scales, strict=True)))
        for name, half, options in _OPTIMIZERS:
            dtype, seed = getattr(torch, half), settings.seed or 0
            ours = _calls(sizes, dtype, getattr(hc.optim, name), options, seed)
            theirs = _calls(sizes, torch.float32, getattr(torch.optim, name), options, seed)
            label = f"{name}{' with momentum' * ('momentum' in options)}, {half}"
            nbytes = 2 * sizes.tables * sizes.batch * sizes.bag * sizes.cols
            contest = Contest("torch", ours[0], {"torch": theirs[0]}, _weights_agree)
            yield Case(f"step: {label}", str(sizes), nbytes, [contest])
            if name != "SGD":
                contest = Contest("torch", ours[1], {"torch": theirs[1]}, lambda a, b: abs(a - b) < 0.02 * b)
                yield Case(f"training: {label}", str(sizes), nbytes, [contest])
