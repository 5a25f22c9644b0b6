"""Trains a small classifier on recordings of different lengths, kept as float16 in one .npy file.

Run it with ``python examples/train_from_numpy.py``. It makes its own data: noisy waves of four pitches.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, random_split

import halfcat as hc

RECORDINGS, CHANNELS, CLASSES, EPOCHS = 2400, 8, 4, 3


class Recordings(Dataset):
    """A sample is a view of the memory-mapped file. Collation is the only copy that it goes through."""

    def __init__(self, path: Path) -> None:
        rng = np.random.default_rng(0)
        self.labels = rng.integers(0, CLASSES, RECORDINGS)
        lengths = rng.integers(20, 100, RECORDINGS)
        waves = [
            np.sin(np.arange(length)[:, None] * 0.4 * (label + 1) + rng.uniform(0, 7))
            + rng.normal(0, 1, (length, CHANNELS))
            for length, label in zip(lengths, self.labels, strict=True)
        ]
        np.save(path, hc.cat(waves, dtype=np.float16))
        self.frames = np.load(path, mmap_mode="r")
        self.starts = np.cumsum([0, *lengths])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, i: int) -> dict:
        frames = self.frames[self.starts[i] : self.starts[i + 1]]
        return {"frames": frames, "length": len(frames), "label": self.labels[i]}


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.filters, self.head = nn.Conv1d(CHANNELS, 32, 9, padding="same"), nn.Linear(32, CLASSES)

    def forward(self, batch: dict) -> torch.Tensor:
        features = self.filters(batch["frames"].mT).relu()
        is_real = torch.arange(features.shape[-1]) < batch["length"][:, None]
        return self.head((features * is_real[:, None]).sum(-1) / batch["length"][:, None])


def train(dataset: Dataset) -> None:
    # Pads the frames to a multiple of 16 and casts them to float32, in one pass.
    collator = hc.Collator(pad={"frames": 0}, multiple=16, dtype=torch.float32)
    training, held_out = random_split(dataset, [0.8, 0.2])
    loader = DataLoader(
        training, 64, shuffle=True, num_workers=1, persistent_workers=True, collate_fn=collator
    )
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    for epoch in range(1, EPOCHS + 1):
        losses, hits = hc.Buffer(window=10), hc.Buffer()
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach()[None])
        with torch.no_grad():
            for batch in DataLoader(held_out, 128, collate_fn=collator):
                hits.append(model(batch).argmax(1) == batch["label"])
        print(
            f"epoch {epoch}: loss {losses.data.mean():.3f}, held-out accuracy {hits.data.float().mean():.3f}"
        )


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        train(Recordings(Path(folder, "frames.npy")))
