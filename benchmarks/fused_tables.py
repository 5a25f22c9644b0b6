"""The benchmark's recommender as experts would write it: float16 tables, float32 Adagrad, one lookup."""

import torch
from torch import nn

from halfcat.bench.recommender import Sizes, initial_weights


class Fbgemm(nn.Module):
    """Its tables update themselves during the backward pass."""

    def __init__(self, sizes: Sizes, lr: float, eps: float, rowwise: bool = False) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

        super().__init__()
        table = (sizes.rows, sizes.cols, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)
        rule = fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD if rowwise else fbgemm.OptimType.EXACT_ADAGRAD
        self.tables = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
            [table] * sizes.tables,
            weights_precision=fbgemm.SparseType.FP16,
            optimizer=rule,
            learning_rate=lr,
            eps=eps,
        )
        self.head, start = initial_weights(sizes, torch.float16)
        self.offsets = torch.arange(sizes.tables * sizes.batch + 1) * sizes.bag
        for weight in self.tables.split_embedding_weights():
            weight.copy_(start)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.tables(ids.view(-1), self.offsets))


class OneTable(nn.Module):
    """In plain torch, for one id a table. It is its table's optimizer too, and rounds to the nearest."""

    def __init__(self, sizes: Sizes, lr: float, eps: float) -> None:
        super().__init__()
        self.head, start = initial_weights(sizes, torch.float16)
        self.table, self.lr, self.eps = start.repeat(sizes.tables, 1), lr, eps
        self.squares = torch.zeros(self.table.shape)
        self.starts = torch.arange(sizes.tables) * sizes.rows

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        self.rows, self.places = (ids.squeeze(2).T + self.starts).flatten().unique(return_inverse=True)
        self.weights = self.table.index_select(0, self.rows).float()
        self.looked_up = self.weights.index_select(0, self.places).requires_grad_()
        return self.head(self.looked_up.view(ids.shape[1], -1))

    def step(self) -> None:
        places = self.places[:, None].expand_as(self.looked_up)
        grad = torch.zeros_like(self.weights).scatter_add_(0, places, self.looked_up.grad)
        squares = self.squares.index_select(0, self.rows).addcmul_(grad, grad)
        self.squares.index_copy_(0, self.rows, squares)
        self.weights.addcdiv_(grad, squares.sqrt_().add_(self.eps), value=-self.lr)
        self.table.index_copy_(0, self.rows, self.weights.half())
