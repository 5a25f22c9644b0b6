"""Train a float16 ``nn.Embedding(sparse=True)`` on the CPU, beside the same model in float32.

The training loop is plain torch, with gradient accumulation and momentum. In float16 it raises
NotImplementedError until ``hc.sparse.enable()`` gives torch a way to add two sparse gradients.
"""

import torch
from torch import nn

import halfcat as hc

WORDS, WIDTH, BATCH, ACCUMULATED = 5000, 32, 4096, 4
#: Keeps float16 gradients clear of underflow. The learning rate is divided by it.
LOSS_SCALE = 1024


def train(dtype: torch.dtype, steps: int = 100) -> list[float]:
    """Fit a table of random vectors, from words drawn by Zipf's law. Returns the loss at each step."""
    torch.manual_seed(0)
    wanted, frequency = torch.randn(WORDS, WIDTH), 1 / torch.arange(1.0, WORDS + 1)
    embedding = nn.Embedding(WORDS, WIDTH, sparse=True).to(dtype)
    optimizer = torch.optim.SGD(embedding.parameters(), lr=100 / LOSS_SCALE, momentum=0.9)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        total = 0.0
        for _ in range(ACCUMULATED):
            words = torch.multinomial(frequency, BATCH, replacement=True)
            loss = nn.functional.mse_loss(embedding(words).float(), wanted[words]) / ACCUMULATED
            (loss * LOSS_SCALE).backward()
            total += loss.item()
        optimizer.step()
        losses.append(total)
    return losses


def main() -> None:
    single = train(torch.float32)
    with hc.sparse.enable():
        half = train(torch.float16)
    print("step  float32  float16")
    for step in [*range(0, len(half), 10), len(half) - 1]:
        print(f"{step:4}  {single[step]:7.4f}  {half[step]:7.4f}")


if __name__ == "__main__":
    main()
