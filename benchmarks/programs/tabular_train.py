"""A small network trains on a table, by way of TensorDataset, random_split and DataLoader."""

import torch
from outcome import print_outcome
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


def main():
    torch.manual_seed(0)
    features = torch.randn(200_000, 54)
    labels = (features @ torch.randn(54, 7)).argmax(1)
    train, test = random_split(TensorDataset(features, labels), [0.9, 0.1])
    model = nn.Sequential(nn.Linear(54, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 7))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(3):
        for x, y in DataLoader(train, 512, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        with torch.no_grad():
            yield torch.cat([model(x) for x, _ in DataLoader(test, 2048)])


print_outcome(main)
