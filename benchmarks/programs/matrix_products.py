"""The control: large and small arithmetic in torch, with no joins, copies, collation or half math."""

import torch
from outcome import print_outcome


def main():
    torch.manual_seed(0)
    large, small = torch.randn(512, 512), torch.randn(16)
    for _ in range(400):
        large = torch.tanh(large @ large)
        for _ in range(500):
            small = torch.sin(small + small)
    yield from (large, small)


print_outcome(main)
