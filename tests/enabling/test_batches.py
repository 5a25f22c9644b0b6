"""An unchanged DataLoader gives the same batches, in the same order, with halfcat on."""

import collections
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from support import assert_same
from torch.utils._pytree import tree_flatten
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate, random_split
from torch.utils.data._utils.collate import collate, default_collate_fn_map

import halfcat as hc

X, Y = torch.arange(1200.0).view(100, 3, 4).half(), torch.arange(100)
Pair = collections.namedtuple("Pair", "x y")


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return tuple(2 * x for x in super().__getitem__(index))


def epoch(dataset, **options):
    torch.manual_seed(0)
    try:
        batches = list(DataLoader(dataset, **({"batch_size": 32, "shuffle": True} | options)))
    except Exception as error:
        return type(error), str(error)
    return tree_flatten([batches, torch.rand(1)])


def check(dataset, **options):
    expected = epoch(dataset, **options)
    with hc.enable():
        got = epoch(dataset, **options)
    assert got[1] == expected[1]
    if not isinstance(expected[0], type):
        for ours, theirs in zip(got[0], expected[0], strict=True):
            assert_same(ours, theirs) if isinstance(theirs, torch.Tensor) else ours == theirs
    assert isinstance(got[0], list) or got[0] is expected[0]


DATASETS = {
    "tensors": lambda: TensorDataset(X, Y),
    "strided tensors": lambda: TensorDataset(X.permute(0, 2, 1), Y[:1].expand(100), X.bfloat16()[:, 1]),
    "channels-last rows": lambda: TensorDataset(X.view(25, 2, 2, 3, 4).permute(0, 1, 4, 2, 3)),
    "a split": lambda: random_split(Subset(TensorDataset(X, Y), Y.flip(0)), [70, 30], torch.Generator())[0],
    "a subset out of range": lambda: Subset(TensorDataset(X), [1, 100]),
    "a subclass": lambda: Doubled(X, Y),
    "gradients": lambda: TensorDataset(X.float().requires_grad_()),
    "a conjugate view": lambda: TensorDataset((X.float() * 1j).conj()),
    "arrays": lambda: [{"x": Pair(x.T, i), "name": "a", "y": x[0, 0]} for i, x in enumerate(X.numpy())],
    "channels-last arrays": lambda: list(X.numpy().reshape(25, 2, 2, 3, 4).transpose(0, 1, 4, 2, 3)),
    "arrays of two dtypes": lambda: [np.ones(2, np.float16), np.ones(2, np.int64)],
    "arrays of two shapes": lambda: [np.ones(2), np.ones(3)],
    "arrays of strings": lambda: [np.array(["a"])] * 2,
    "dates": lambda: [np.datetime64("2020-01-01")] * 2,
}


@pytest.mark.parametrize("name", DATASETS)
def test_batches_and_errors_are_torchs(name):
    check(DATASETS[name]())


@pytest.mark.parametrize("name", ["a split", "a subclass", "arrays"])
def test_with_workers(name):
    check(DATASETS[name](), num_workers=1)


@pytest.mark.parametrize("collate_fn", [None, hc.collate, hc.Collator(dtype="float32")])
def test_a_tensor_dataset_is_read_without_samples(collate_fn, monkeypatch):
    dataset = Subset(TensorDataset(X, Y), range(10, 90))
    check(dataset, collate_fn=collate_fn)
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda self, index: pytest.fail("a sample was read"))
    with hc.enable():
        assert len(list(DataLoader(dataset, 32, collate_fn=collate_fn))) == 3


def test_another_collate_function_gets_the_datasets_own_rows():
    with hc.enable():
        samples = next(iter(DataLoader(TensorDataset(X), 2, collate_fn=list)))
    assert samples[1][0].data_ptr() == X[1].data_ptr()


def test_a_dataset_may_change_between_batches():
    dataset = TensorDataset(X.clone())
    with hc.enable():
        batches = iter(DataLoader(dataset, 1))
        next(batches)
        dataset.tensors[0].zero_()
        assert not next(batches)[0].any()
        dataset.tensors[0].data = Y
        assert next(batches)[0].tolist() == [2]


def test_a_function_that_the_program_registers_is_used(monkeypatch):
    with hc.enable():
        own = default_collate_fn_map | {torch.Tensor: lambda batch, collate_fn_map: "own"}
        assert collate([np.ones(2)], collate_fn_map=own) == "own"
        with monkeypatch.context() as patch:
            patch.setitem(default_collate_fn_map, torch.Tensor, own[torch.Tensor])
            assert next(iter(DataLoader(TensorDataset(X), 2))) == ["own"]


def test_a_copy_of_torchs_table_of_functions_can_be_pickled():
    with hc.enable():
        table = pickle.loads(pickle.dumps(default_collate_fn_map))
    batch = collate(list(zip(X, X.numpy(), strict=True)), collate_fn_map=table)
    assert [torch.equal(field, X) for field in batch] == [True, True]


@pytest.mark.parametrize(
    "indices", [[-1, 3], Y[:3], Y.numpy()[:3], Y[:6].view(3, 2), [[0, 1], [2, 3]], Y[3], []]
)
def test_what_a_batch_sampler_may_give(indices, any_path):
    check(TensorDataset(X, Y), batch_size=1, shuffle=False, batch_sampler=[indices])


ODD = [
    (row.astype(ml_dtypes.bfloat16), row[::-1], row.astype(">f2"), ml_dtypes.bfloat16(3))
    for row in X.numpy().copy()  # X's own memory moves when it is sent to a worker
]


@pytest.mark.parametrize("context", [None, "fork", "spawn"])
def test_bfloat16_flipped_and_big_endian_samples(context):
    with pytest.raises(TypeError):
        default_collate(ODD)
    with hc.enable():
        (batch,) = DataLoader(ODD, 100, num_workers=int(bool(context)), multiprocessing_context=context)
    for got, expected in zip(
        batch, (X.bfloat16(), X.flip(1), X, torch.full((100,), 3).bfloat16()), strict=True
    ):
        assert_same(got, expected)
