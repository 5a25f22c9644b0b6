"""torch's own joins and copies give the same with halfcat's hooks as without."""

import threading
from functools import partial

import numpy as np
import pytest
import torch
from support import FEW_SEEDS, Torch, assert_same, draw_layout, draw_shape, fenced, laid_out
from torch.utils._python_dispatch import TorchDispatchMode

import halfcat as hc
from halfcat.backends.torch import dispatcher
from halfcat.kernels.observation import observer
from halfcat.overrides import operators
from halfcat.runtime.control import pool


def by_torch(call):
    """The result or the error of torch's own kernels, while halfcat is on."""
    operators._uninstall()
    try:
        return outcome(call)
    finally:
        operators._is_wanted = True
        operators._update_table()


def outcome(call):
    try:
        return call()
    except Exception as error:
        return type(error), str(error)


def check(call):
    got, expected = outcome(call), by_torch(call)
    if isinstance(expected, tuple):
        assert got == expected
    else:
        assert_same(got, expected, any_nan=got.is_floating_point())
        assert (got.stride(), got.storage_offset()) == (expected.stride(), expected.storage_offset())
        assert got.untyped_storage().nbytes() == expected.untyped_storage().nbytes()
        assert got.is_inference() or got._version == expected._version
    return got


def halves(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).half()


A, IMAGES = halves(640, 512), halves(4, 32, 48, 48)
LAST = IMAGES.contiguous(memory_format=torch.channels_last)
TAKEN = {
    "cat": lambda: torch.cat([A, A[:, :3]], 1),
    "cat with an input of shape (0,)": lambda: torch.cat([torch.empty(0), A]),
    "cat channels-last": lambda: torch.cat([LAST[:1], LAST[:1]], 1),
    "cat into out": lambda: torch.cat([A, A], out=torch.empty(1280, 512)),
    "stack": lambda: torch.stack([A, A], 1),
    "stack into out": lambda: torch.stack([A, A], out=torch.empty(2, 640, 512).half()),
    "hstack": lambda: torch.hstack([A, A]),
    "contiguous": lambda: A.T.contiguous(),
    "clone": lambda: A[:, 1:].clone(),
    "clone of a dense view": lambda: A.T[None].clone(),
    "reshape": lambda: A.T.reshape(-1),
    "to a dtype": lambda: A[1:, 1:].float(),
    "to a memory format": lambda: IMAGES.to(memory_format=torch.channels_last),
    "copy_ with broadcasting": lambda: torch.zeros(3, 640, 512).half().copy_(A[:1]),
    "assignment": lambda: torch.nn.functional.pad(A, (1, 2)),
    "repeat": lambda: A.repeat(2, 2),
}


@pytest.mark.parametrize("name", TAKEN)
@pytest.mark.parametrize("inference", [False, True])
def test_calls_are_taken(name, inference, taken):
    with torch.inference_mode(inference):
        result = check(TAKEN[name])
    assert taken[-1] and result.is_inference() == inference


def shifted():
    x = A.clone()
    return x[:, 1:].copy_(x[:, :-1])


PASSED_ON = {
    "no inputs": lambda: torch.ops.aten.cat([]),
    "shapes that differ": lambda: torch.cat([A, A[:, 1:]]),
    "a dim out of range": lambda: torch.cat([A, A], 2),
    "an input of rank 0": lambda: torch.cat([A, A[0, 0]]),
    "out of a lower kind": lambda: torch.cat([A, A], out=torch.empty(1280, 512, dtype=torch.int64)),
    "out that is an input": lambda: torch.cat([A[:320], A[320:]], out=A),
    "copy_ that does not broadcast": lambda: torch.empty(1, 512).copy_(A),
    "copy_ into an expanded tensor": lambda: torch.empty(512).expand(640, -1).copy_(A),
    "copy_ into overlapping windows": lambda: torch.zeros(99).unfold(0, 50, 1).copy_(A[:50, :50]),
    "copy_ from itself": shifted,
    "channels-last of rank 2": lambda: A.clone(memory_format=torch.channels_last),
    "a conjugate view": lambda: torch.complex(A.float(), A.float())[:9].conj().clone(),
    "a negated view": lambda: A[:9]._neg_view().clone(),
    "bytes viewed as bool": lambda: A[:9].view(torch.bool).clone().view(torch.uint8),
    "float to integer": lambda: A.long(),
    "another layout": lambda: torch.ops.aten._to_copy(A, layout=torch.sparse_coo),
}


@pytest.mark.parametrize("name", PASSED_ON)
def test_errors_and_odd_calls_are_torchs(name, taken):
    check(PASSED_ON[name])
    taken.clear()
    outcome(PASSED_ON[name])
    assert not any(taken[-1:])


def test_an_out_of_another_shape_is_resized(taken):
    check(lambda: torch.cat([A, A], out=torch.empty(0).half()))


def test_other_devices_are_left_alone(taken):
    assert A.to("meta").is_meta and torch.cat([A.to("meta")] * 2).shape == (1280, 512)
    assert not any(taken)


@pytest.mark.parametrize("seed", FEW_SEEDS)
def test_random_layouts_against_protected_pages(seed, taken):
    rng = np.random.default_rng(seed)

    def draw(shape, **how):
        return fenced(
            rng, laid_out(rng, Torch, shape, "int16", draw_layout(rng, Torch, len(shape), **how))[0]
        )

    for _ in range(12):
        shape = draw_shape(rng, rng.integers(1, 7), 3000)
        x, y, dim = draw(shape), draw(shape), int(rng.integers(-len(shape), len(shape)))
        target, source = (
            draw(shape, writable=True),
            draw([size if rng.random() < 0.8 else 1 for size in shape]),
        )
        taken.clear()
        for call in (partial(torch.cat, [x, y], dim), partial(torch.stack, [x, y], dim), x.clone):
            check(call)
        assert torch.equal(target.copy_(source), source.expand(shape))
        assert len(taken) >= 4 and all(taken)


def test_by_default_torch_keeps_the_copies_that_it_is_as_fast_at(taken):
    wide = A.float()
    with hc.options(delegate=True):
        taken.clear()
        wide.copy_(A), wide.copy_(wide[:1].clone()), A[:2].T.clone(), wide[:, 1:].copy_(A[:, 1:])
    assert taken == [False, False, False, False, True]


def test_a_lazy_clone_gets_its_own_memory_before_it_is_written(taken):
    original = A.clone()
    original._lazy_clone().copy_(A + 1)
    assert taken[-1] and torch.equal(original, A)


def test_results_are_ordinary(taken):
    for result in (torch.cat([A, A]), A.T.contiguous()):
        kept = result.flatten()[:5].tolist()
        assert result.resize_(2 * result.numel()).share_memory_()[:5].tolist() == kept


def test_large_copies_use_recycled_memory_unless_memory_is_profiled(taken):
    before, copy = pool.live, A.clone()
    assert pool.live - before >= copy.nbytes
    with torch.profiler.profile(profile_memory=True) as profile:
        torch.cat([A, A]), A.clone()
    used = {event.key: event.cpu_memory_usage for event in profile.key_averages()}
    assert (used["aten::cat"], used["aten::clone"], used["aten::copy_"]) == (2 * A.nbytes, A.nbytes, 0)


def test_gradients_and_the_copies_of_a_backward_pass(taken):
    def gradient():
        x = A.clone().requires_grad_()
        loss = (torch.cat([x.T.contiguous(), x.T.float()]) * A.T.repeat(2, 1)).sum()
        taken.clear()
        loss.backward()
        return x.grad

    gradient()
    assert any(taken)
    check(gradient)


def test_a_write_is_seen_by_autograd(taken):
    x = A.clone()
    loss = (x * torch.ones(1, requires_grad=True)).sum()
    x.copy_(A)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_modes_autocast_transforms_and_tracing(taken):
    def work(x):
        return torch.cat([x.mT.contiguous(), x.mT.float()], -1)

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.seen = (*getattr(self, "seen", ()), function)
            return function(*args, **(kwargs or {}))

    def recorded():
        with Record() as mode:
            work(A)
        return mode.seen

    def autocast():
        with torch.autocast("cpu", torch.float16):
            return work(A)

    assert recorded() == by_torch(recorded)
    check(autocast)
    check(lambda: torch.vmap(work)(A.view(2, 320, 512)))
    check(lambda: torch.func.functionalize(work)(A))
    check(lambda: torch.func.jvp(work, (A,), (A + 1,))[1])
    check(lambda: torch.jit.trace(work, A)(A + 1))
    observer.enter = 0
    check(lambda: torch.compile(work, backend="aot_eager", fullgraph=True)(A))
    assert [kernel.unboxed for kernel in dispatcher.kernels()] == operators._addresses


def test_threads_copy_while_halfcat_is_turned_on_and_off():
    expected, wrong, stop = torch.cat([A.T, A.T]), [], threading.Event()

    def work():
        while not stop.is_set():
            wrong.extend([] if torch.equal(torch.cat([A.T.contiguous(), A.T]), expected) else [1])

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(20):
            with hc.options(wait=True), hc.enable():
                A.T.contiguous()
    finally:
        stop.set()
    for thread in threads:
        thread.join()
    assert not wrong


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_another_librarys_kernel_stays(taken):
    library = torch.library.Library("aten", "IMPL")
    library.impl("clone", lambda x, memory_format=None: x + 1, "CPU")
    try:
        assert torch.equal(by_torch(A.clone), A + 1) and torch.equal(A.clone(), A + 1)
    finally:
        library._destroy()
    assert torch.equal(A.clone(), A)
