"""Decoded HWC frames are cropped, made CHW, batched by a DataLoader, and normalised."""

import numpy as np
import torch
from outcome import print_outcome
from torch.utils.data import DataLoader, Dataset


class Crops(Dataset):
    def __init__(self):
        self.frames = np.random.default_rng(0).integers(0, 256, (64, 256, 340, 3), np.uint8)

    def __len__(self):
        return 8192

    def __getitem__(self, index):
        top, left = torch.randint(32, (2,)).tolist()
        crop = self.frames[index % len(self.frames), top : top + 224, left : left + 224]
        return torch.from_numpy(crop).permute(2, 0, 1).contiguous(), index % 10


def main():
    torch.manual_seed(0)
    mean, std = torch.tensor([[124.0, 116, 104], [58, 57, 57]]).view(2, 3, 1, 1)
    for images, _ in DataLoader(Crops(), 64, shuffle=True):
        batch = images.float().sub_(mean).div_(std).to(torch.bfloat16, memory_format=torch.channels_last)
        yield batch[:, :, ::56, ::56].clone()


print_outcome(main)
