"""transformers' Swin, randomly initialised, takes a few training steps under autocast."""

import torch
from outcome import print_outcome
from transformers import SwinConfig, SwinForImageClassification


def main():
    torch.manual_seed(0)
    model = SwinForImageClassification(SwinConfig(depths=[2, 2], num_heads=[3, 6], num_labels=10))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for _ in range(5):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(torch.randn(8, 3, 224, 224), labels=torch.randint(10, (8,))).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss
    yield from model.parameters()


print_outcome(main)
