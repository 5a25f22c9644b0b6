"""Batches on their way from a DataLoader's workers to the trainer."""

import errno
import gc
import multiprocessing
import os
import resource
import signal
import stat
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import halfcat as hc
from halfcat.batches import inbox, recycling

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="blocks are shared on Linux only"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]
LARGE = 20_000  # float16 elements of a sample that goes through shared memory


def samples(count, length=LARGE, convert=np.asarray):
    return [{"x": convert(np.full(length, i, np.float16)), "i": i} for i in range(count)]


def loader(dataset, collate_fn=hc.collate, workers=1, **options):
    options = {"multiprocessing_context": "fork", "timeout": 60} | options
    return DataLoader(dataset, 2, num_workers=workers, collate_fn=collate_fn, **options)


def is_intact(batch):
    return bool((np.asarray(batch["x"]) == np.asarray(batch["i"])[:, None]).all())


def blocks(process="self"):
    """The names of the blocks that a process has mapped."""
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    return {line.split()[5] for line in lines if "memfd:halfcat" in line}


def descriptors(process="self"):
    return len(os.listdir(f"/proc/{process}/fd"))


@pytest.fixture(autouse=True)
def no_block_outlives_its_batches():
    yield
    gc.collect()
    assert not blocks()


@pytest.fixture(scope="module", autouse=True)
def kernels_loaded_before_any_fork():
    for convert in (np.asarray, torch.tensor):
        hc.collate(samples(2, convert=convert))


@pytest.mark.parametrize("length", [0, 3, LARGE, 600_000])
@pytest.mark.parametrize("to", ["torch", "numpy"])
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_workers_give_what_the_trainer_would(convert, to, length):
    data, collator = samples(21, length, convert), hc.Collator(to=to)
    alone = DataLoader(data, 2, collate_fn=collator)
    for got, expected in zip(loader(data, collator, 2), alone, strict=True):
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
        assert type(got["x"]) is type(expected["x"])
        got["x"] += 1


def test_padding_casts_and_promotion(backend):
    def sample(i):
        row = backend.array(np.arange(1000 * i) % 200, "float32")
        return (
            row,
            np.ones(LARGE, ml_dtypes.bfloat16),
            backend.array(np.ones(LARGE), ["uint8", "int32"][i % 2]),
        )

    data, collator = [sample(i) for i in range(40)], hc.Collator(pad=7, multiple=64, dtype=torch.bfloat16)
    for got, expected in zip(loader(data, collator), DataLoader(data, 2, collate_fn=collator), strict=True):
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
        assert not any(tensor.is_shared() for tensor in got)  # none took torch's route


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_start_methods_with_persistent_workers(method):
    batches = loader(samples(40), persistent_workers=True, multiprocessing_context=method)
    kept = next(iter(batches))  # and that epoch is abandoned
    for _ in range(2):
        assert [is_intact(batch) for batch in batches] == [True] * 20
    assert is_intact(kept)
    assert 0 < len(blocks()) <= 8


def test_iterable_dataset_whose_workers_end_at_different_times():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(samples(3 + 20 * get_worker_info().id))

    kept = list(loader(Stream(), workers=2))
    assert [is_intact(batch) for batch in kept] == [True] * 14


def test_the_error_is_the_same_with_workers():
    data = [{"img": np.ones((3, 4, 4))}, {"img": np.ones((3, 2, 4))}]
    for batches in (loader(data), DataLoader(data, 2, collate_fn=hc.collate)):
        with pytest.raises(hc.ShapeError) as caught:
            list(batches)
        assert "in field 'img', sample 1 has shape (3, 2, 4), but sample 0 has (3, 4, 4)" in str(caught.value)
        traceback.clear_frames(caught.tb)  # collected in a cycle, the iterator waits 5 s for its worker


def test_samples_that_require_gradients_are_an_error_and_not_a_hang():
    with pytest.raises(RuntimeError, match="detach them") as caught:
        list(loader([torch.ones(1, requires_grad=True)] * 2))
    traceback.clear_frames(caught.tb)


VIEWS = {
    "slice": (lambda x: x[1, 5:], lambda view: view[-1]),
    "detached": (torch.Tensor.detach, lambda view: view[1, -1]),
    "array": (torch.Tensor.numpy, lambda view: view[1, -1]),
    "storage": (torch.Tensor.untyped_storage, lambda view: torch.empty(0).half().set_(view)[-1]),
    "capsule": (torch.utils.dlpack.to_dlpack, lambda view: torch.from_dlpack(view)[1, -1]),
}


@pytest.mark.parametrize(("keep", "last_value"), VIEWS.values(), ids=list(VIEWS))
def test_any_view_keeps_a_batch_from_being_overwritten(keep, last_value):
    kept = [keep(batch["x"]) for batch in loader(samples(40))]
    assert [float(last_value(view)) for view in kept] == list(range(1, 40, 2))


def test_500_kept_batches_need_no_more_descriptors():
    before, kept, counts = resource.getrlimit(resource.RLIMIT_NOFILE), [], []
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors() + 100, before[1]))
    try:
        for batch in loader(samples(1000)):
            kept.append(batch)
            counts.append(
                [descriptors(), *(descriptors(child.pid) for child in multiprocessing.active_children())]
            )
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    assert [is_intact(batch) for batch in kept] == [True] * 500
    assert counts[-1][0] == counts[0][0]
    assert max(map(max, counts)) < counts[0][0] + 100


def test_a_hoard_is_copied_out_of_shared_memory(monkeypatch):
    monkeypatch.setattr(inbox, "MOST_HELD", 5)
    kept = list(loader(samples(60)))
    assert [is_intact(batch) for batch in kept] == [True] * 30
    assert len(blocks()) == 5


def shared_bytes(process):
    links = Path(f"/proc/{process}/fd").iterdir()
    with suppress(FileNotFoundError):  # one was closed meanwhile
        return sum(link.stat().st_size for link in links if "memfd:halfcat" in os.readlink(link))
    return shared_bytes(process)


def test_blocks_follow_the_batches_sizes_and_go_when_the_worker_is_idle(monkeypatch):
    monkeypatch.setattr(recycling, "IDLE_SECONDS", 0.4)
    x = torch.ones(1 << 20)
    batches = loader([x[: int(50_000 * 1.08**i)] for i in range(40) for _ in "ab"], persistent_workers=True)
    for batch in batches:
        (worker,) = multiprocessing.active_children()
        assert shared_bytes(worker.pid) < 7 * batch.nbytes + (4 << 20)
    deadline = time.monotonic() + 60
    while shared_bytes(worker.pid):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert (
        sum(m.rss for m in psutil.Process().memory_maps() if "memfd:halfcat" in m.path) < 1.5 * batch.nbytes
    )
    assert (batch == 1).all()


def test_a_kept_batch_takes_little_more_than_its_size():
    lengths = [1 << 18] * 20 + [1 << 17] * 20
    kept = [batch for batch in loader([torch.ones(n) for n in lengths]) if batch.shape[1] == 1 << 17]
    gc.collect()
    mapped = sum(m.size for m in psutil.Process().memory_maps() if "memfd:halfcat" in m.path)
    assert 1 < mapped / sum(batch.nbytes for batch in kept) < 1.15


@pytest.mark.parametrize("spare_descriptors", [1000, 100])
def test_a_worker_that_holds_many_batches_still_sends_them_in_blocks(spare_descriptors):
    class Shuffled(IterableDataset):
        def __iter__(self):
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors() + spare_descriptors, limit))
            yield from reversed([hc.collate([sample]) for sample in samples(200)])

    for batch in DataLoader(Shuffled(), None, num_workers=1, multiprocessing_context="fork"):
        assert is_intact(batch) and blocks()


def as_it_is(batch):
    return batch


@pytest.mark.parametrize("to", ["numpy", "torch"])
def test_a_numpy_batch_is_a_copy_of_what_the_worker_caches(to):
    class Cached:
        batch = None

        def __len__(self):
            return 1

        def __getitem__(self, i):
            if self.batch is None:
                self.batch = np.asarray(hc.Collator(to=to)([np.ones(LARGE)] * 2))
            self.batch += 1
            return self.batch, self.batch.T, self.batch[:, ::2]

    batches, kept = (
        DataLoader(
            Cached(),
            None,
            num_workers=1,
            collate_fn=as_it_is,
            persistent_workers=True,
            multiprocessing_context="fork",
        ),
        [],
    )
    for _ in range(3):
        ((whole, transposed, stepped),) = batches
        whole *= 10
        kept.append((whole, transposed, stepped))
        assert transposed.flags.f_contiguous and stepped.flags.c_contiguous and blocks()
    assert [[set(x.flat) for x in parts] for parts in kept] == [[{10 * i}, {i}, {i}] for i in (2, 3, 4)]


def test_a_numpy_batch_can_be_read_after_its_worker_has_ended(tmp_path):
    def saving(batch):
        batch = hc.Collator(to="numpy")(batch)
        (tmp_path / "message").write_bytes(ForkingPickler.dumps(batch))
        return batch

    (batch,) = loader(samples(2), saving)
    assert not multiprocessing.active_children()
    assert is_intact(ForkingPickler.loads((tmp_path / "message").read_bytes()))
    child = multiprocessing.get_context("fork").Process(target=batch["x"].fill, args=(9,))
    child.start(), child.join()
    assert is_intact(batch)


def test_a_forked_child_and_its_parent_each_keep_their_view():
    def watch(batch, ready):
        ready.wait()
        sys.exit(not is_intact(batch))

    context, batches = multiprocessing.get_context("fork"), iter(loader(samples(40)))
    held, ready = [next(batches), next(batches)], context.Event()
    child = context.Process(target=lambda: (held.pop(), watch(held[0], ready)))
    child.start()
    del held[0]
    assert all(map(is_intact, batches))
    ready.set()
    child.join()
    assert child.exitcode == 0
    assert is_intact(held[0])


@pytest.mark.parametrize("length", [4, LARGE])
@pytest.mark.parametrize("to", ["torch", "numpy"])
def test_a_collate_function_may_change_the_batch(to, length):
    def changed(batch):
        batch = hc.Collator(to=to)(batch)
        x = batch["x"]
        x[:, 0] = -1
        return {"x": x[:, 1:], "i": batch["i"] * 1, "flipped": x.T, "doubled": x * 2, "rows": [*x] * 50}

    kept = list(loader(samples(20, length), changed))
    assert len(kept) == 10
    for batch in kept:
        assert is_intact(batch)
        assert (batch["flipped"][0] == -1).all()
        assert (batch["doubled"] == batch["flipped"].T * 2).all()
        assert (batch["rows"][-1] == batch["flipped"][:, 1]).all()


def test_a_worker_may_keep_batches_and_send_them_again():
    first = []

    def remembering(batch):
        first.append(hc.collate(batch))
        return first[0], first[-1]

    pairs = list(loader(samples(150), remembering))
    assert all(is_intact(old) and old["i"][0] == 0 and is_intact(new) for old, new in pairs)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_other_tensors_of_a_worker_arrive_as_torch_would_send_them():
    def others():
        plain = torch.arange(6.0).reshape(2, 3)
        return (
            plain,
            plain.T[1:],
            plain.to_sparse(),
            torch.nn.Parameter(plain * 2),
            torch.ones(1, device="meta"),
        )

    ((_, received),) = loader(samples(2), lambda batch: (hc.collate(batch), others()))
    torch.testing.assert_close(received, others(), check_stride=True)
    assert [x.requires_grad for x in received] == [False, False, False, True, False]
    received[0].zero_()
    assert not received[1].any()


def test_tensors_that_are_shared_already_stay_shared():
    counter = torch.zeros(1).share_memory_()
    ((_, received),) = loader(samples(2), lambda batch: (hc.collate(batch), counter))
    received += 1
    assert counter.item() == 1


def test_pin_memory_reads_batches_in_a_thread_of_its_own(monkeypatch):
    if not torch.accelerator.is_available():  # torch's own thread, with a plain copy for the pinned one
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
        monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *device: tensor.clone())
    batches = iter(loader(samples(60), pin_memory=True))
    kept = [next(batches) for _ in range(30)]
    assert all(map(is_intact, kept))
    assert 0 < len(blocks()) <= 6


def test_batches_may_be_dropped_by_other_threads():
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(is_intact, loader(samples(200), workers=2))) == [True] * 100


def refuse_pages(worker):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    os.posix_fallocate = full


def limit_file_size(worker):
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))


@pytest.mark.parametrize("shortage", [refuse_pages, limit_file_size])
def test_without_shared_memory_batches_go_through_the_pipe(shortage):
    kept = list(loader(samples(8, 600_000), worker_init_fn=shortage))
    assert [is_intact(batch) for batch in kept] == [True] * 4
    assert not blocks()


def test_where_blocks_do_not_exist_torch_shares_large_fields(monkeypatch):
    monkeypatch.setattr("halfcat.batches.outbox.has_memfd", lambda: False)
    kept = list(loader(samples(8, 100_000)))
    assert [is_intact(batch) and batch["x"].is_shared() for batch in kept] == [True] * 4


def test_blocks_have_no_name_and_only_their_owner_may_open_them():
    batches = iter(loader(samples(4)))
    next(batches), next(batches)
    (worker,) = multiprocessing.active_children()
    links = [
        link for link in Path(f"/proc/{worker.pid}/fd").iterdir() if "memfd:halfcat" in os.readlink(link)
    ]
    assert {(link.stat().st_nlink, stat.S_IMODE(link.stat().st_mode)) for link in links} == {(0, 0o600)}


def test_a_killed_worker_is_reported_and_its_batches_stay_readable():
    batches = iter(loader(samples(40), timeout=0))
    kept, (worker,) = next(batches), batches._workers
    handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's would raise at an unforeseeable line
    try:
        worker.kill()
        worker.join()
        batches._timeout = 0.1  # how long torch waits before it looks for dead workers
        with pytest.raises(RuntimeError, match="DataLoader worker"):
            list(batches)
    finally:
        signal.signal(signal.SIGCHLD, handler)
    assert is_intact(kept)


def test_a_killed_trainer_leaves_nothing_behind(tmp_path):
    code = f"""if True:
        import time, numpy as np, torch, halfcat as hc
        torch.utils.data._utils.worker.MP_STATUS_CHECK_INTERVAL = 0.1
        data = [np.ones({LARGE}, np.float16)] * 40
        torch.multiprocessing.set_start_method("fork")
        for batch in torch.utils.data.DataLoader(data, 2, num_workers=1, collate_fn=hc.collate):
            print(flush=True)
            time.sleep(60)
    """
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, env=environment) as trainer:
        trainer.stdout.readline()
        (worker,) = psutil.Process(trainer.pid).children()
        mapped = Path(f"/proc/{worker.pid}/maps").read_text()
        trainer.kill()
    assert "memfd:halfcat" in mapped
    assert "/dev/shm/torch" not in mapped
    deadline = time.monotonic() + 20
    while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert not list(tmp_path.iterdir())


def test_the_trainer_keeps_its_own_way_of_pickling():
    before = dict(ForkingPickler._extra_reducers)
    assert all(map(is_intact, loader(samples(4))))
    assert ForkingPickler._extra_reducers == before
