"""``ArrayDataset`` gives what a list of its samples gives, under any collate function."""

import copy
import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch
from support import as_numpy, assert_same
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

import halfcat as hc

Pair = namedtuple("Pair", "x y")
ROWS = 23


def fields_in(backend):
    rng = np.random.default_rng(0)
    x = backend.array(rng.normal(size=(ROWS, 3, 2)), "float32")
    offsets = np.cumsum([0, *rng.integers(0, 9, ROWS)])
    ids = hc.Ragged(backend.array(rng.integers(1, 99, offsets[-1]), "int32"), offsets)
    return {
        "x": hc.Shards([x[:5], x[5:]]),
        "y": backend.array(range(ROWS), "int64"),
        "input_ids": ids,
        "z": None,
    }


def assert_same_batches(got, expected):
    assert type(got) is type(expected)
    if hasattr(expected, "shape"):
        assert_same(got, expected)
    elif isinstance(expected, dict):
        assert list(got) == list(expected)
        assert_same_batches(list(got.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_same_batches(*pair)
    else:
        assert got == expected


def epoch(dataset, collate, **options):
    order = np.random.default_rng(1).permutation(len(dataset)).tolist()
    return list(DataLoader(dataset, 5, sampler=order, collate_fn=collate, **options))


def listed(dataset):
    return [dataset[i] for i in range(len(dataset))]


@pytest.mark.parametrize(
    "options",
    [
        {"pad": -1},
        {"pad": 0, "multiple": 4, "side": "left", "dtype": "float16", "to": "numpy"},
        {"pad": {"input_ids": 7}, "mask": "attention_mask", "multiple": 8},
        {"pack": True},
    ],
    ids=str,
)
def test_a_collator_reads_whole_batches(backend, options, monkeypatch, any_path):
    dataset, collator = hc.ArrayDataset(fields_in(backend)), hc.Collator(**options)
    expected = epoch(listed(dataset), collator)
    monkeypatch.setattr(hc.ArrayDataset, "read_samples", None)
    assert_same_batches(epoch(dataset, collator), expected)


@pytest.mark.parametrize("collate", [hc.collate, default_collate])
@pytest.mark.parametrize("make", [lambda x, y: x, lambda x, y: (x, y), Pair, lambda x, y: {"x": x, "y": y}])
def test_batches_are_those_of_default_collate(backend, make, collate):
    fields = fields_in(backend)
    dataset = Subset(hc.ArrayDataset(make(fields["x"], fields["y"])), range(ROWS - 1, 3, -1))
    assert_same_batches(epoch(dataset, collate), epoch(listed(dataset), default_collate))


def sorting(samples):
    samples.sort(key=len)
    return hc.Collator(pad=0)(samples)


@pytest.mark.parametrize(
    "collate",
    [
        torch.cat,
        pad_sequence,
        sorting,
        copy.copy,
        lambda samples: samples[::2] + samples,
        lambda samples: pickle.loads(pickle.dumps(samples)),
        lambda samples: isinstance(samples, list),
    ],
)
def test_other_collate_functions_get_a_list(collate):
    dataset = hc.ArrayDataset(hc.Ragged(torch.arange(30), [0, 4, 5, 5, 12, 20, 23, 30]))
    assert_same_batches(epoch(dataset, collate), epoch(listed(dataset), collate))


def test_functions_registered_with_torch_are_honoured(monkeypatch):
    dataset = hc.ArrayDataset({"x": np.eye(3)})
    monkeypatch.setitem(default_collate_fn_map, set, lambda batch, collate_fn_map: None)
    with monkeypatch.context() as patch:
        patch.setattr(hc.ArrayDataset, "read_samples", None)
        assert hc.collate(dataset.__getitems__([0, 1]))["x"].shape == (2, 3)
    monkeypatch.setitem(default_collate_fn_map, np.ndarray, lambda batch, collate_fn_map: sum(batch).tolist())
    assert hc.collate(dataset.__getitems__([0, 1])) == {"x": [1, 1, 0]}


def test_the_getitem_of_a_subclass_is_run():
    class Doubled(hc.ArrayDataset):
        def __getitem__(self, index):
            return super().__getitem__(index) * 2

    assert next(iter(DataLoader(Doubled(np.arange(3)), 3, collate_fn=hc.collate))).tolist() == [0, 2, 4]
    with pytest.raises(TypeError, match="Doubled has its own __getitem__"):
        hc.take(Doubled(np.arange(3)), [0])


def test_ragged_rows_need_no_fill_in_a_batch_where_they_agree():
    dataset = hc.ArrayDataset({"ids": hc.Ragged(np.arange(7), [0, 2, 4, 7])})
    assert hc.collate(dataset.__getitems__([1, 0]))["ids"].tolist() == [[2, 3], [0, 1]]
    with pytest.raises(hc.ShapeError, match="field 'ids', sample 1"):
        hc.collate(dataset.__getitems__([1, 2]))
    with pytest.raises(IndexError, match="index 3 is out of range for 3 rows"):
        dataset.__getitems__([1, 3])


def test_tensors_may_change_and_move_between_batches(any_path):
    x = torch.zeros(100, 4096)
    dataset = hc.ArrayDataset(TensorDataset(x))
    assert not hc.collate(dataset.__getitems__(range(50)))[0].any()
    x.share_memory_().fill_(1)
    assert hc.collate(dataset.__getitems__(range(50)))[0].all()
    x.data = torch.ones(2, 4096)
    with pytest.raises(IndexError):
        hc.collate(dataset.__getitems__(range(50)))


def test_gradients_reach_a_field():
    x = torch.ones(3, 2, requires_grad=True)
    hc.collate(hc.ArrayDataset(x).__getitems__([2, 2])).sum().backward()
    assert x.grad.tolist() == [[0, 0], [0, 0], [2, 2]]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_reopen_files(tmp_path, context):
    rows = np.arange(ROWS * 4096, dtype=np.int32).reshape(ROWS, -1)
    np.save(tmp_path / "rows.npy", rows)
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    dataset = hc.ArrayDataset({"whole": mapped, "parts": hc.Shards([mapped[:9, ::-2], mapped[9:, ::-2]])})
    assert len(pickle.dumps(dataset)) < 2000
    batches = epoch(dataset, hc.collate, num_workers=1, multiprocessing_context=context)
    assert_same_batches(batches, epoch(dataset, hc.collate))
    assert as_numpy(batches[0]["whole"])[0, 0] % 4096 == 0


def test_several_indices_give_what_a_tensor_dataset_gives():
    plain = Subset(TensorDataset(torch.arange(12).view(6, 2), torch.arange(6)), [5, 3, 1, 0])
    dataset, batches = hc.ArrayDataset(plain), [[0, 3], [-2]]
    for got, rows in zip(DataLoader(dataset, None, sampler=batches), batches, strict=True):
        assert [x.tolist() for x in got] == [x.tolist() for x in plain[rows]]
    assert dataset[::-2][1].tolist() == dataset[torch.tensor([3, 1])][1].tolist() == [0, 3]


def test_gradients_of_shards_are_refused_in_a_worker():
    dataset = hc.ArrayDataset(hc.Shards([torch.ones(2, 2, requires_grad=True)]))
    with pytest.raises(RuntimeError, match="cannot leave a worker"):
        next(iter(DataLoader(dataset, 2, num_workers=1, collate_fn=hc.collate, timeout=60)))
