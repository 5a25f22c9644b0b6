"""A contrastive loss over the embeddings of all ranks, whose batches differ in size.

    torchrun --nproc-per-node=3 examples/uneven_ranks.py

Rank 0 deals out a batch, each rank embeds its share, and every rank scores its own rows against
all rows. It runs on NCCL if there is a GPU for each rank, and otherwise on gloo.
"""

import os

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

import halfcat as hc


def loss_of(rows: torch.Tensor, everyone: torch.Tensor, first_row: int) -> torch.Tensor:
    targets = torch.arange(first_row, first_row + len(rows), device=rows.device)
    return cross_entropy(rows @ everyone.T, targets, reduction="sum") / len(everyone)


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = dist.get_rank()
    sizes = [(5, 0, 2)[i % 3] for i in range(dist.get_world_size())]

    torch.manual_seed(0)  # the same weights on every rank
    weight = (torch.randn(16, 8) / 8).to(device).requires_grad_()
    batch = torch.randn(sum(sizes), 16).to(device) if rank == 0 else None

    rows = hc.distributed.scatter_split(batch, sizes) @ weight
    everyone = hc.distributed.all_gather_cat(rows)
    loss_of(rows, everyone, sum(sizes[:rank])).backward()  # on every rank, also one with no rows
    dist.all_reduce(weight.grad)
    print(f"rank {rank}: {tuple(rows.shape)} of {tuple(everyone.shape)}\n", end="")

    if batch is not None:
        (expected,) = torch.autograd.grad(loss_of(batch @ weight, batch @ weight, 0), weight)
        torch.testing.assert_close(weight.grad, expected)
        print("gradients match a single process")
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" not in os.environ:
        raise SystemExit(f"start it with: torchrun --nproc-per-node=3 {__file__}")
    main()
