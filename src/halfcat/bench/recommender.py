"""A click model of embedding tables under a small float32 network, and batches of skewed ids for it."""

from typing import Any, NamedTuple

import torch
from torch import nn


class Sizes(NamedTuple):
    tables: int
    rows: int
    cols: int
    batch: int
    bag: int  # ids for each sample and table. With 1 the tables are nn.Embedding, else nn.EmbeddingBag.

    def __str__(self) -> str:
        return f"{self.tables} x ({self.rows}, {self.cols}), batch {self.batch} x {self.bag}"


def draw_ids(sizes: Sizes, generator: torch.Generator) -> torch.Tensor:
    """Zipf's law with exponent 1. The frequent rows are spread over the table, as hashed ids are."""
    ranks = sizes.rows ** torch.rand(sizes.tables, sizes.batch, sizes.bag, generator=generator)
    return ranks.long() * 1_000_003 % sizes.rows


def initial_weights(sizes: Sizes, dtype: torch.dtype) -> tuple[nn.Module, torch.Tensor]:
    """The network, and the values that each table starts from. They are the same in every dtype."""
    torch.manual_seed(0)
    head = nn.Sequential(nn.Linear(sizes.tables * sizes.cols, 16), nn.ReLU(), nn.Linear(16, 1), nn.Flatten(0))
    distinct = (torch.randn(4096, sizes.cols) / 16).bfloat16().to(dtype)
    return head, distinct.index_select(0, torch.arange(sizes.rows) % len(distinct))


class Recommender(nn.Module):
    def __init__(self, sizes: Sizes, dtype: torch.dtype, mode: str = "sum") -> None:
        super().__init__()
        self.head, start = initial_weights(sizes, dtype)
        kind: Any = nn.EmbeddingBag if sizes.bag > 1 else nn.Embedding
        options = {"mode": mode} if sizes.bag > 1 else {}
        self.tables = nn.ModuleList(
            kind.from_pretrained(start.clone(), freeze=False, sparse=True, **options)
            for _ in range(sizes.tables)
        )

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        looked_up = [table(rows.squeeze(1)) for table, rows in zip(self.tables, ids, strict=True)]
        return self.head(torch.cat(looked_up, 1).float())


def train_step(model: nn.Module, optimizers: list[Any], ids: Any, clicks: torch.Tensor) -> float:
    """Returns the mean loss. The gradient is that of the sum, which keeps it clear of float16's underflow."""
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss = nn.functional.binary_cross_entropy_with_logits(model(ids), clicks, reduction="sum")
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    return loss.item() / len(clicks)
