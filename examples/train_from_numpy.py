"""Trains a small classifier on recordings of different lengths, kept as float16 in one .npy file.

Run it with ``python examples/train_from_numpy.py``. It makes its own data: noisy waves of four pitches.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import random_split

import halfcat as hc

RECORDINGS, CHANNELS, CLASSES, EPOCHS = 2400, 8, 4, 3


def recordings(path: Path) -> dict:
    """The frames stay in the memory-mapped file. Making a batch is the only copy that they go through."""
    rng = np.random.default_rng(0)
    labels, lengths = rng.integers(0, CLASSES, RECORDINGS), rng.integers(20, 100, RECORDINGS)
    waves = [
        np.sin(np.arange(length)[:, None] * 0.4 * (label + 1) + rng.uniform(0, 7))
        + rng.normal(0, 1, (length, CHANNELS))
        for length, label in zip(lengths, labels, strict=True)
    ]
    np.save(path, hc.cat(waves, dtype=np.float16))
    return {"frames": hc.Ragged(np.load(path, mmap_mode="r"), np.cumsum([0, *lengths])), "label": labels}


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.filters, self.head = nn.Conv1d(CHANNELS, 32, 9, padding="same"), nn.Linear(32, CLASSES)

    def forward(self, batch: dict) -> torch.Tensor:
        features, is_real = self.filters(batch["frames"].mT).relu(), batch["mask"][:, None]
        return self.head((features * is_real).sum(-1) / is_real.sum(-1))


def train(fields: dict) -> None:
    training, held_out = random_split(hc.ArrayDataset(fields), [0.8, 0.2])
    # Pads the frames to a multiple of 16, casts them to float32 and makes their mask, in one pass.
    options = {"pad": {"frames": 0}, "multiple": 16, "mask": "mask", "dtype": torch.float32}
    loader, checks = hc.Loader(training, 64, shuffle=True, **options), hc.Loader(held_out, 128, **options)
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    for epoch in range(1, EPOCHS + 1):
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            hits = hc.cat([model(batch).argmax(1) == batch["label"] for batch in checks])
        print(f"epoch {epoch}: loss {loss.item():.3f}, held-out accuracy {hits.float().mean():.3f}")


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        train(recordings(Path(folder, "frames.npy")))
