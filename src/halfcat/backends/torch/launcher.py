"""A launcher on torch's memory, device and stream."""

import torch

from halfcat.kernels.cuda.launch import Launcher


class TorchLauncher(Launcher):
    def __init__(self, device: torch.device, capability: int) -> None:
        super().__init__(capability)
        self.device = device

    def empty(self, count: int) -> torch.Tensor:
        return torch.empty(count, dtype=torch.int64, device=self.device)

    def upload(self, words: memoryview) -> torch.Tensor:
        # torch's allocator keeps a pinned block from reuse until the copies out of it have run.
        return torch.frombuffer(words, dtype=torch.int64).pin_memory().to(self.device, non_blocking=True)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def carry_out(self, encoded: bytearray) -> None:
        with torch.cuda.device(self.device):
            super().carry_out(encoded)
