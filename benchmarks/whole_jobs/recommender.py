"""A click model with 26 embedding tables of 100,000 x 64 takes 100 Adagrad steps on batches of 2,048."""

import ctypes
import json
import math
import warnings

from whole_jobs import Job, Way, imports_done

TABLES, ROWS, COLS, BATCH, STEPS = 26, 100_000, 64, 2048, 100
LR, EPS = 0.01, 1e-3


def prepare(folder, scale):
    import torch

    from halfcat.bench.recommender import Sizes, draw_ids

    sizes, generator = Sizes(TABLES, int(ROWS * scale), COLS, BATCH, 1), torch.Generator().manual_seed(0)
    ids = torch.stack([draw_ids(sizes, generator) for _ in range(max(int(STEPS * scale), 4))])
    scores = torch.randn(sizes.rows, generator=generator) / 2  # a hidden one for each id decides the clicks
    clicks = scores[ids].sum((1, 3)).sigmoid().bernoulli(generator=generator)
    torch.save((tuple(sizes), ids, clicks), folder / "clicks.pt")


def train(folder, build):
    """The mean loss of the last quarter. ``build`` gives the model, and the optimizers of its tables."""
    import torch
    import torch._dynamo  # which an optimizer would import when it is made

    from halfcat.bench.recommender import Sizes, train_step

    imports_done()
    warnings.filterwarnings("ignore", "Sparse invariant checks")  # from torch's Adagrad
    sizes, ids, clicks = torch.load(folder / "clicks.pt", mmap=True)
    model, *optimizers = build(Sizes(*sizes))
    optimizers.append(torch.optim.SGD(model.head.parameters(), 1e-4))
    losses = [train_step(model, optimizers, *batch) for batch in zip(ids, clicks, strict=True)]
    return torch.tensor(losses[-len(losses) // 4 :]).mean().item()


def with_adagrad(folder, optim, dtype):
    from halfcat.bench.recommender import Recommender

    def build(sizes):
        model = Recommender(sizes, dtype)
        return model, optim.Adagrad(model.tables.parameters(), LR, eps=EPS)

    return train(folder, build)


def in_float32(folder):
    import torch

    return with_adagrad(folder, torch.optim, torch.float32)


def keep_freed_memory():
    """Tell glibc's malloc to map no block afresh and to trim nothing, so that steps fault no pages in."""
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


def by_hand(folder):
    from fused_tables import OneTable

    keep_freed_memory()
    return train(folder, lambda sizes: (model := OneTable(sizes, LR, EPS), model))


def with_fbgemm(folder):
    import fbgemm_gpu.split_table_batched_embeddings_ops_training  # noqa: F401
    from fused_tables import Fbgemm

    keep_freed_memory()
    return train(folder, lambda sizes: [Fbgemm(sizes, LR, EPS)])


def halfcat(folder):
    import torch

    import halfcat as hc

    hc.enable()
    return with_adagrad(folder, hc.optim, torch.float16)


JOB = Job(
    "Training a recommender",
    Way("float32 tables, `torch.optim.Adagrad`", in_float32),
    (
        Way("one float16 table, Adagrad by hand, `mallopt`", by_hand),
        Way("FBGEMM's fused float16 tables, `mallopt`", with_fbgemm, needs="fbgemm_gpu"),
    ),
    Way("float16 tables, `hc.optim.Adagrad`, `hc.enable()`", halfcat),
    lambda result, usual: math.isclose(json.loads(result), json.loads(usual), rel_tol=0.01),
)
