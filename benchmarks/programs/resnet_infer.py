"""transformers' ResNet-50, randomly initialised, classifies batches of images."""

import torch
from outcome import print_outcome
from transformers import ResNetConfig, ResNetForImageClassification


def main():
    torch.manual_seed(0)
    model = ResNetForImageClassification(ResNetConfig(num_labels=1000)).eval()
    with torch.inference_mode():
        for _ in range(3):
            yield model(torch.randn(16, 3, 224, 224)).logits


print_outcome(main)
