"""A recommender with 26 embedding tables and pairwise dot products takes training steps."""

import torch
from outcome import print_outcome
from torch import nn

TABLES, ROWS, WIDTH, BATCH = 26, 20_000, 16, 4096


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(ROWS, WIDTH, sparse=True) for _ in range(TABLES))
        self.bottom = nn.Sequential(nn.Linear(13, 64), nn.ReLU(), nn.Linear(64, WIDTH))
        self.pairs = torch.tril_indices(TABLES + 1, TABLES + 1, -1)
        self.top = nn.Sequential(nn.Linear(WIDTH + self.pairs.shape[1], 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, numbers, categories):
        dense = self.bottom(numbers)
        features = torch.stack([dense, *(table(categories[:, i]) for i, table in enumerate(self.tables))], 1)
        products = torch.bmm(features, features.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], 1)).squeeze(1)


def main():
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)  # the gradient of indexing is otherwise summed in any order
    torch.utils.deterministic.fill_uninitialized_memory = False
    model = Recommender()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(40):
        logits = model(torch.randn(BATCH, 13), torch.randint(ROWS, (BATCH, TABLES)))
        loss = nn.functional.binary_cross_entropy_with_logits(logits, torch.rand(BATCH).round())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss
    yield model.tables[0].weight


print_outcome(main)
