"""Sends tensors and short messages between the ranks of a group."""

import json
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

#: Holds the message about any usual tensor. A longer one costs a second round.
MESSAGE_BYTES = 192
_LENGTH_BYTES = 4
#: Keeps these sends apart from any that the program has pending, on backends with tags.
_TAG = 0x68616C66


class Wire:
    """This process's place in a group. Ranks are counted within the group."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group, self.rank = group, dist.get_rank(group)
        if self.rank < 0:
            raise ValueError(f"rank {dist.get_rank()} is not a member of the group")
        self.size = dist.get_world_size(group)
        backends = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))
        #: The kinds of device whose tensors the group can send.
        self.devices = [device for device, name in backends.items() if device == "cpu" or name != "gloo"]

    def global_ranks(self) -> list[int]:
        return dist.get_process_group_ranks(self.group)

    def exchange(self, sends: Mapping[int, torch.Tensor], receives: Mapping[int, torch.Tensor]) -> None:
        """Move contiguous tensors to and from other ranks, as bytes, so that any dtype goes.

        Empty ones go too: NCCL needs every rank to take part in a group's first batch.
        """
        operations = [
            dist.P2POp(move, _as_bytes(tensors[peer]), group=self.group, tag=_TAG, group_peer=peer)
            for move, tensors in ((dist.irecv, receives), (dist.isend, sends))
            # Each rank starts with its neighbour, so that they do not all queue for rank 0.
            for peer in ((self.rank + step) % self.size for step in range(1, self.size))
            if peer in tensors
        ]
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()

    def share(self, message: Any) -> list[Any]:
        """Every rank's message, in rank order. They travel as JSON: nothing is unpickled."""
        text, room = json.dumps(message, separators=(",", ":")).encode(), MESSAGE_BYTES
        framed = len(text).to_bytes(_LENGTH_BYTES, "little") + text
        while True:
            frames = self._all_gather(framed[:room].ljust(room))
            ends = [_LENGTH_BYTES + int.from_bytes(frame[:_LENGTH_BYTES], "little") for frame in frames]
            if max(ends) <= room:
                return [json.loads(frame[_LENGTH_BYTES:end]) for frame, end in zip(frames, ends, strict=True)]
            room = max(ends)

    def _all_gather(self, frame: bytes) -> list[bytes]:
        # The device follows the group and not the caller's tensor, about which ranks may disagree.
        device = "cpu" if "cpu" in self.devices else self.devices[0]
        mine = torch.frombuffer(bytearray(frame), dtype=torch.uint8).to(device)
        frames = mine.repeat(self.size, 1)
        # One hop, where gloo's all_gather takes a hop for each rank.
        self.exchange(dict.fromkeys(range(self.size), mine), dict(enumerate(frames.unbind())))
        return [row.tobytes() for row in frames.cpu().numpy()]


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
