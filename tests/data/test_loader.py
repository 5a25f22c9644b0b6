"""``Loader``: its batches, their order, and resuming."""

import json
import pickle
import threading
import time
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from support import assert_same, dense, run_python
from torch.utils.data import TensorDataset, random_split

import halfcat as hc
from halfcat.data import order


def rows_of(loader):
    return [batch.tolist() for batch in loader]


def numbers(count, batch_size, **options):
    return hc.Loader(np.arange(count), batch_size, **{"shuffle": True, "seed": 1, "to": "numpy"} | options)


@pytest.mark.parametrize("to", ["torch", "numpy"])
@pytest.mark.parametrize("batch_size", [7, 1500])
def test_batches_are_what_a_collator_makes_of_the_rows(backend, to, batch_size, either_path):
    rng, count = np.random.default_rng(0), 2000
    x = backend.array(rng.normal(size=(count, 3, 50)))
    fields = {
        "row": np.arange(count),
        "x": hc.Shards([x[:9], x[9:]]),
        "y": dense(rng, backend, (count,), "bool"),
        "z": None,
    }
    dataset, collator, seen = hc.ArrayDataset(fields), hc.Collator(dtype="float32", to=to), []
    for batch in list(hc.Loader(fields, batch_size, shuffle=True, dtype="float32", to=to)):
        seen += (rows := batch["row"].tolist())
        assert list(batch) == list(fields) and batch["z"] is None
        if len(seen) < 50 or len(rows) != 7:
            expected = collator([{"x": x[i], "y": dataset.fields.sources[2][i]} for i in rows])
            assert_same(batch["x"], expected["x"])
            assert_same(batch["y"], expected["y"])
    assert sorted(seen) == list(range(count)) != seen


def test_the_kind_of_a_batch_follows_the_fields(either_path):
    x, y = torch.arange(6, dtype=torch.uint8).view(3, 2), torch.arange(3.0)
    assert rows_of(hc.Loader(x, 2)) == [[[0, 1], [2, 3]], [[4, 5]]]
    images, labels = next(iter(hc.Loader(TensorDataset(x, y), 2, dtype={0: torch.float16})))
    assert (images.dtype, labels.dtype) == (torch.float16, torch.float32)
    part = random_split(TensorDataset(x, y), [2, 1])[0]
    assert next(iter(hc.Loader(part, 2)))[1].tolist() == part.indices


@pytest.mark.parametrize("width", [4, 300_000])
def test_batches_are_ordinary_and_never_overwritten(backend, width, either_path):
    x = backend.array(np.arange(6).repeat(width).reshape(6, width))
    loader = hc.Loader(x, 2)
    kept = [batch[1] for batch in loader]
    for batch in loader:
        assert batch.untyped_storage().nbytes() == batch.nbytes and batch._base is None
        batch.resize_(3, width).zero_().share_memory_()
    assert [row.unique().tolist() for row in kept] == [[1], [3], [5]]


def test_byte_swapped_and_text_fields(any_path):
    fields = np.arange(4).astype(">f2"), np.array(["a", "b", "c", "d"]), np.arange(4)
    assert [x.tolist() for x in next(iter(hc.Loader(fields, 2, to="numpy")))] == [[0, 1], ["a", "b"], [0, 1]]
    assert_same(next(iter(hc.Loader(fields[0], 2))), torch.tensor([0, 1], dtype=torch.float16))


@pytest.mark.parametrize("count", [1, 2, 5, 31, 64, 4096, 4097, 100_003])
def test_an_epoch_is_a_permutation(count, either_path):
    assert (np.sort(np.concatenate(list(numbers(count, 1000)))) == np.arange(count)).all()


def test_the_order_never_changes(either_path):
    assert rows_of(numbers(10, 10)) == [[7, 3, 1, 6, 2, 9, 5, 0, 8, 4]]
    assert order.shuffled(order.network_for(2**40 + 5, 3, 2), 2**40, 2**40 + 5, 2).tolist() == [
        319293773031,
        862311739493,
        506086067419,
    ]


def test_orders_are_uniform(gather_kernels_only):
    counts = Counter(tuple(order.shuffled(order.network_for(5, 0, epoch), 0, 5, 1)) for epoch in range(6000))
    assert len(counts) == 120 and sum((count - 50) ** 2 / 50 for count in counts.values()) < 180
    rows = order.shuffled(order.network_for(100_000, 0, 0), 0, 100_000, 1)
    for first, second in ((np.arange(100_000), rows), (rows[:-512], rows[512:]), (rows[:-1], rows[1:])):
        for cells in (first // 3125 * 32 + second // 3125, first % 32 * 32 + second % 32):
            assert np.bincount(cells).var() / np.bincount(cells).mean() < 1.15


def test_each_epoch_has_its_own_order_fixed_by_the_seed():
    loader = numbers(50, 8)
    first, second = rows_of(loader), rows_of(loader)
    assert first != second and first == rows_of(numbers(50, 8)) != rows_of(numbers(50, 8, seed=2))
    loader.set_epoch(1)
    assert rows_of(loader) == second
    orders = []
    for seed in (5, 5, 6):
        torch.manual_seed(seed)
        orders.append(rows_of(numbers(50, 8, seed=None, to="torch")))
    assert orders[0] == orders[1] != orders[2]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("batch_size", [1, 2, 4])
def test_ranks_get_disjoint_rows_and_as_many_batches(batch_size, drop_last):
    for count in range(28):
        options = {"seed": None, "drop_last": drop_last, "world_size": 3}
        loaders = [numbers(count, batch_size, rank=rank, **options) for rank in range(3)]
        shares = list(map(rows_of, loaders))
        assert len({*map(len, loaders), *map(len, shares)}) == 1
        batches = [batch for share in shares for batch in share]
        assert all(
            len(batch) == batch_size if drop_last else 0 < len(batch) <= batch_size for batch in batches
        )
        rows = [row for batch in batches for row in batch]
        whole = 3 * batch_size if drop_last else 3 if batch_size == 1 or count < 3 else 1
        assert len(set(rows)) == len(rows) == count - count % whole


@pytest.mark.parametrize("read_ahead", [False, True])
@pytest.mark.parametrize("done", [0, 1, 6, 7])
def test_resuming(done, read_ahead, monkeypatch):
    monkeypatch.setattr("halfcat.data.loader.GROUP_ARRAYS", 2)
    options = {"rank": 1, "world_size": 2, "read_ahead": read_ahead}
    loader, resumed = numbers(49, 4, **options), numbers(49, 4, seed=9, **options)
    rows_of(loader)
    batches = iter(loader)
    list(islice(batches, done))
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    resumed.set_epoch(1)
    assert rows_of(resumed) == rows_of(batches)
    assert resumed.state_dict() == loader.state_dict() and loader.state_dict()["epoch"] == 2
    assert rows_of(resumed) == rows_of(loader)


def test_a_state_from_another_layout_is_refused():
    loader = numbers(50, 4)
    numbers(60, 8).load_state_dict(loader.state_dict())
    next(iter(loader))
    with pytest.raises(ValueError, match="batch_size=4, but here it is 8"):
        numbers(50, 8).load_state_dict(loader.state_dict())


def test_a_pickled_loader_goes_on(either_path):
    loader = numbers(50, 4)
    rows_of(loader)
    assert rows_of(pickle.loads(pickle.dumps(loader))) == rows_of(loader)


def test_a_waiting_trainer_gets_a_thread_which_ends_with_the_iteration(monkeypatch):
    read, threads = hc.Loader._read, []

    def slowly(*arguments):
        threads.append(threading.current_thread())
        time.sleep(0.003)
        return read(*arguments)

    monkeypatch.setattr(hc.Loader, "_read", slowly)
    monkeypatch.setattr("halfcat.data.loader.GROUP_ARRAYS", 1)
    for _ in islice(numbers(50, 1), 20):
        time.sleep(0.003)
    assert threads[0] is threading.current_thread() is not threads[-1]
    threads[-1].join(60)
    assert not threads[-1].is_alive()


def test_files_that_are_not_in_memory(tmp_path, monkeypatch, gather_kernels_only):
    np.save(tmp_path / "x.npy", np.arange(1000))
    values = np.load(tmp_path / "x.npy", mmap_mode="r")
    loader = hc.Loader((values[:100], hc.Ragged(values, np.arange(101) * 10)), 8, shuffle=True)
    monkeypatch.setattr("halfcat.data.ahead._disk_bytes", iter(range(0, 10**9, 4096)).__next__)
    monkeypatch.setattr("halfcat.data.loader.GROUP_ARRAYS", 1)
    assert all((rows[:, 0] == 10 * first).all() for first, rows in loader)
    assert loader._disk.should_request


def test_pinned_batches_are_written_in_place(monkeypatch, either_path):
    with pytest.warns(UserWarning, match="without an accelerator"):
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
        hc.Loader(np.arange(3), 2, pin_memory=True)
    made, empty = [], torch.empty

    def pinned(*arguments, pin_memory=False, **options):
        made.extend([tensor := empty(*arguments, **options)] * pin_memory)
        return tensor

    monkeypatch.setattr(torch, "empty", pinned)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", int)
    batches = list(hc.Loader(hc.Ragged(np.arange(4), [0, 1, 3, 4]), 2, pad=9, pin_memory=True))
    assert list(map(id, batches)) == list(map(id, made)) and rows_of(batches) == [[[0, 9], [1, 2]], [[3]]]


@pytest.mark.parametrize(
    ("fields", "options", "error", "message"),
    [
        ({"x": np.ones(3), "y": np.ones(4)}, {}, hc.ShapeError, "field 'y' has 4 rows, but field 'x' has 3"),
        ({"x": [1, 2]}, {}, TypeError, "field 'x' must be a NumPy array"),
        ({"x": torch.ones(2, device="meta")}, {}, TypeError, "field 'x' must be a dense tensor on the CPU"),
        ({"x": np.array(["a"])}, {}, TypeError, "field 'x' has dtype <U1"),
        ({}, {}, hc.ShapeError, "no fields"),
        ({"x": hc.Ragged(np.ones(3), [0, 1, 3])}, {}, hc.ShapeError, "field 'x' has rows of several lengths"),
        ({"x": hc.Ragged(np.ones(3, "u2"), [0, 1, 3])}, {"pad": -100}, ValueError, "field 'x'.*-100"),
        ({"labels": hc.Ragged(np.ones(3), [0, 1, 3])}, {"pad": 0}, ValueError, "'labels': -100"),
        ({"x": np.ones(3)}, {"dtype": {"y": "float16"}}, ValueError, "the field 'y'"),
        ({"x": np.ones(3)}, {"dtype": "int64"}, TypeError, "must be floating"),
        ({"x": np.ones(3)}, {"batch_size": 0}, ValueError, "batch_size"),
        ({"x": np.ones(3)}, {"rank": 2, "world_size": 2}, ValueError, "rank must be below"),
    ],
)
def test_errors_come_before_anything_is_read(fields, options, error, message):
    with pytest.raises(error, match=message):
        hc.Loader(fields, **{"batch_size": 2} | options)


def test_numpy_batches_need_no_torch():
    code = """
        import sys
        sys.modules["torch"] = sys.modules["ml_dtypes"] = None
        import numpy as np, halfcat as hc
        loader = hc.Loader(hc.Ragged(np.arange(3), [0, 1, 3]), 2, shuffle=True, pad=0, mask="m", to="numpy")
        print(next(iter(loader))["m"].sum())
    """
    assert run_python(code, HALFCAT_DELEGATE="0") == "3\n"


def test_a_trainer_may_outlive_the_main_thread():
    run_python("""
        import os, threading, numpy as np, halfcat as hc
        def train():
            threading.main_thread().join()
            status = 1
            try:
                status = sum(1 for _ in loader) != 40
            finally:
                os._exit(status)
        loader = hc.Loader(np.arange(40), 1, to="numpy", read_ahead=True)
        threading.Thread(target=train).start()
    """)


def test_no_grad_holds_for_every_batch():
    loader = hc.Loader(torch.ones(100, 2, requires_grad=True), 1, read_ahead=True)
    with torch.no_grad():
        assert not any(batch.requires_grad for batch in loader)


def test_a_batch_size_beyond_int64(gather_kernels_only):
    assert [batch.tolist() for batch in hc.Loader(np.arange(3), 2**70)] == [[0, 1, 2]]


def test_a_tensor_that_is_transposed_in_place(gather_kernels_only):
    x = torch.arange(4).view(2, 2)
    loader = hc.Loader(x, 2)
    assert torch.equal(*loader, x)
    x.t_()
    assert torch.equal(*loader, x)


def test_a_forked_child_can_finish_an_epoch():
    run_python("""
        import os, signal, numpy as np, halfcat as hc
        batches = iter(hc.Loader(np.arange(2000), 1, to="numpy", read_ahead=True))
        next(batches)
        if not os.fork():
            signal.alarm(60)
            os._exit([batch.item() for batch in batches] != list(range(1, 2000)))
        assert os.wait()[1] == 0
    """)


@pytest.mark.parametrize("kind", ["Loader", "ArrayDataset", "samples", "Shards"])
def test_an_epoch_inside_a_compiled_function(kind, any_path):
    x, ids = np.arange(10, dtype=np.float16), hc.Ragged(torch.arange(10), range(11))
    fields, shards = {"x": x, "ids": ids}, hc.Shards(torch.arange(10)[:, None].split(3))
    samples = [{"x": x[i], "ids": [i]} for i in range(10)]
    rows = torch.arange(10).split(4)
    batches = {
        "Loader": hc.Loader(fields, 4, shuffle=True, pad=0),
        "ArrayDataset": torch.utils.data.DataLoader(hc.ArrayDataset(fields), 4, collate_fn=hc.collate),
        "samples": torch.utils.data.DataLoader(samples, 4, collate_fn=hc.Collator(pad=0)),
        "Shards": ({"x": shards[index, 0], "ids": hc.take(shards, index)} for index in rows),
    }[kind]

    def epoch():
        total = 0
        for batch in batches:
            total += (batch["x"] * batch["ids"][:, 0]).sum()
        return total

    torch.compiler.reset()
    assert torch.compile(epoch, backend="eager")() == sum(i * i for i in range(10))
