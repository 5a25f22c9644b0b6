"""Under ``enable``, every large tensor has its memory from the pool."""

import ctypes
import io
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import halfcat as hc
from halfcat.backends.torch.internals import library
from halfcat.runtime.control import pool

N = 1 << 20


@pytest.fixture
def handle():
    with hc.options(wait=True), hc.enable() as handle:
        yield handle


def test_large_tensors_are_recycled_and_outlive_the_handle(handle):
    before = pool.live
    small, x = torch.ones(1000), torch.ones(N)
    assert pool.live == before + 4 * N and x.data_ptr() % 64 == 0
    address = x.sin().data_ptr()
    assert any(x.cos().data_ptr() == address for _ in range(2))
    handle.remove()
    y = x * 2
    assert pool.live == before + 4 * N and y.sum() + small.sum() == 2 * N + 1000
    del x
    assert pool.live == before


def test_such_tensors_are_ordinary(handle):
    before, x, stored = pool.live, torch.arange(N), io.BytesIO()
    lazy = torch.arange(N)._lazy_clone()
    x.resize_(2 * N)[N:] = lazy._lazy_clone().add_(N)
    torch.save(x, stored)
    assert torch.equal(torch.load(io.BytesIO(stored.getvalue())), torch.arange(2 * N))
    if (child := os.fork()) == 0:
        os._exit(int(x.numpy()[-1] != 2 * N - 1 or len(torch.empty(N)) != N))
    assert os.waitpid(child, 0)[1] == 0 and x.share_memory_()[-1] == 2 * N - 1
    del lazy
    assert pool.live == before


def test_torch_reports_a_lack_of_memory_and_profiles_its_use(handle):
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        torch.empty(1 << 58, dtype=torch.uint8)
    with torch.profiler.profile(profile_memory=True) as profile:
        x = torch.empty(N)
    assert max(event.cpu_memory_usage for event in profile.events()) == x.nbytes


def test_blocks_are_freed_by_their_address_alone_whoever_made_them(handle):
    """As oneDNN's are, through the allocator's ``raw_deleter``."""
    word, before = ctypes.c_int64, pool.live
    allocator = ctypes.CFUNCTYPE(word)(("_ZN3c1015GetCPUAllocatorEv", library()))()
    table = (word * 6).from_address(word.from_address(allocator).value)

    def allocate(nbytes):
        data_ptr = (word * 4)()
        ctypes.CFUNCTYPE(word, word, word, word)(table[2])(ctypes.addressof(data_ptr), allocator, nbytes)
        return data_ptr[0]

    blocks = [allocate(nbytes) for nbytes in (0, 100, 64 * N)]
    handle.remove()
    blocks.append(allocate(64 * N))
    assert pool.live == before + 64 * N
    for block in blocks:
        ctypes.CFUNCTYPE(None, word)(ctypes.CFUNCTYPE(word, word)(table[4])(allocator))(block)
    assert pool.live == before


def test_models_train_to_the_same_bits_on_several_threads():
    torch.manual_seed(0)
    images, start = torch.randn(4, 8, 64, 64), nn.Conv2d(8, 16, 3).state_dict()

    def train(_):
        weights = [value.clone().requires_grad_() for value in start.values()]
        for _ in range(3):
            loss = nn.functional.conv2d(images, *weights).relu().square().mean()
            weights = [w - g for w, g in zip(weights, torch.autograd.grad(loss, weights), strict=True)]
        return weights[0]

    expected = train(0)
    with hc.options(wait=True), hc.enable(), ThreadPoolExecutor(3) as threads:
        assert all(torch.equal(weight, expected) for weight in threads.map(train, range(6)))
