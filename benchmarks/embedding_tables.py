"""A recommender's half tables with ``hc.optim``: speed beside FBGEMM, final loss, and memory.

    python benchmarks/embedding_tables.py speed | loss | memory

``speed`` needs the release of ``fbgemm-gpu-cpu`` that goes with the installed torch. Run ``memory`` with
``MALLOC_MMAP_THRESHOLD_=65536``, or the peak varies with the holes that batches leave in glibc's heap.
"""

import resource
from functools import partial
from itertools import cycle

import click
import torch
from fused_tables import Fbgemm
from torch import nn

import halfcat as hc
from halfcat.bench.measure import medians, wall_clock
from halfcat.bench.recommender import Recommender, Sizes, draw_ids, train_step

LR, EPS = 0.01, 1e-3


@click.group()
@click.pass_context
def main(context: click.Context) -> None:
    context.with_resource(hc.options(wait=True))
    torch.sparse.check_sparse_tensor_invariants.disable()


@main.command()
@click.option("--sizes", nargs=5, type=int, multiple=True, metavar="TABLES ROWS COLS BATCH BAG")
def speed(sizes: list[tuple[int, ...]]) -> None:
    """A whole training step with Adagrad."""
    for numbers in sizes or [(26, 100_000, 64, 2048, 1), (26, 100_000, 64, 2048, 10)]:
        for rowwise in (False, True):
            _time_steps(Sizes(*numbers), rowwise)


def _time_steps(sizes: Sizes, rowwise: bool) -> None:
    generator, ours = torch.Generator().manual_seed(0), Recommender(sizes, torch.float16)
    batches, clicks = [draw_ids(sizes, generator) for _ in range(8)], torch.rand(sizes.batch).round()
    adagrad = hc.optim.Adagrad(ours.tables.parameters(), LR, eps=EPS, rowwise=rowwise)

    def stepper(model: nn.Module, *optimizers: torch.optim.Optimizer) -> partial[float]:
        every, ids = [*optimizers, torch.optim.SGD(model.head.parameters(), 1e-5)], cycle(batches)
        return partial(lambda: train_step(model, every, next(ids), clicks))

    steps = [stepper(ours, adagrad), stepper(Fbgemm(sizes, LR, EPS, rowwise))]
    losses = [[step() for _ in range(10)][-1] for step in steps]
    if abs(losses[0] - losses[1]) > 0.02 * losses[1]:
        raise AssertionError(f"the losses differ: {losses}")
    halfcat, fbgemm = (1e3 * seconds for seconds in medians(steps, 1.5, wall_clock))
    print(f"{sizes}, {rowwise=}: halfcat {halfcat:.1f} ms, FBGEMM {fbgemm:.1f} ms, {fbgemm / halfcat:.2f}x")


@main.command()
@click.option("--steps", default=2000)
def loss(steps: int) -> None:
    """The mean loss of the last tenth of a run, on clicks that a hidden score of each id decides."""
    sizes, generator = Sizes(4, 2000, 16, 256, 1), torch.Generator().manual_seed(0)
    scores, batches = torch.randn(sizes.rows, generator=generator), []
    for _ in range(steps):
        ids = draw_ids(sizes, generator)
        batches.append((ids, scores[ids].sum((0, 2)).sigmoid().bernoulli(generator=generator)))

    def final_loss(dtype: torch.dtype, kind: partial[torch.optim.Optimizer]) -> float:
        model = Recommender(sizes, dtype)
        for (
            table
        ) in model.tables:  # torch's sparse momentum gains entries at every step; the rule is the same
            table.sparse = kind.func is not torch.optim.SGD
        optimizers = [kind(model.tables.parameters()), torch.optim.SGD(model.head.parameters(), 2e-4)]
        losses = [train_step(model, optimizers, *batch) for batch in batches]
        return sum(losses[-steps // 10 :]) / (steps // 10)

    runs = {"SGD": {"lr": 2e-3, "momentum": 0.9}, "Adagrad": {"lr": 0.01}, "SparseAdam": {"lr": 3e-4}}
    for name, options in runs.items():
        single = final_loss(torch.float32, partial(getattr(torch.optim, name), **options))
        print(f"{name}: torch in float32 {single:.4f}")
        for dtype in (torch.float16, torch.bfloat16):
            for stochastic in (True, False):
                half = final_loss(
                    dtype, partial(getattr(hc.optim, name), **options, stochastic_rounding=stochastic)
                )
                print(f"  {dtype}, {stochastic=}: {half:.4f}, {half / single - 1:+.2%}")


@main.command()
@click.argument("name", type=click.Choice(["Adagrad", "SparseAdam"]), default="Adagrad")
def memory(name: str) -> None:
    """What a rowwise optimizer adds to the peak of a process that has run forward and backward passes."""
    sizes, generator = Sizes(26, 100_000, 64, 2048, 1), torch.Generator().manual_seed(0)

    def peak_after_training(model: Recommender, sizes: Sizes, steps: bool) -> int:
        optimizers = [getattr(hc.optim, name)(model.tables.parameters(), rowwise=True)] if steps else []
        for _ in range(40):
            model.zero_grad()
            train_step(model, optimizers, draw_ids(sizes, generator), torch.ones(sizes.batch))
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    small = sizes._replace(tables=1, rows=10)
    peak_after_training(Recommender(small, torch.float16), small, True)  # loads the code
    model = Recommender(sizes, torch.float16)
    without, with_steps = (peak_after_training(model, sizes, steps) for steps in (False, True))
    tables = sum(weight.nbytes for weight in model.tables.parameters())
    print(f"{name}: tables {tables >> 20} MiB, plus {(with_steps - without) / tables:.1%}")


if __name__ == "__main__":
    main()
