"""``collate`` and ``Collator`` in one process."""

import copy
import pickle
from collections import OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import MappingProxyType

import ml_dtypes
import numpy as np
import pytest
import torch
from support import DTYPES, as_numpy, assert_same, dense, draw_layout, laid_out, run_python
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

import halfcat as hc

Point = namedtuple("Point", "x y")


class Marked(torch.Tensor):
    pass


def assert_same_batch(got, expected):
    assert type(got) is type(expected)
    if torch.is_tensor(expected):
        assert_same(got, expected)
    elif isinstance(expected, str | bytes):
        assert got == expected
    elif hasattr(expected, "keys"):
        assert list(got) == list(expected)
        assert_same_batch(list(got.values()), list(expected.values()))
    else:
        for pair in zip(got, expected, strict=True):
            assert_same_batch(*pair)


SAMPLES = {
    "nested": lambda i: {
        "a": (np.full(3, i, np.float16), [i, i / 2]),
        "b": {"c": f"s{i}", "d": (b"x", i > 1)},
    },
    "named tuple": lambda i: Point(torch.full((2, 2), i), Point(i, "name")),
    "mappings": lambda i: [OrderedDict(a=i), defaultdict(list, a=i), MappingProxyType({"a": i}), {}],
    "sequences": lambda i: (deque([i, i]), UserList([i]), range(i, i + 2), [], ()),
    "numpy scalars": lambda i: [
        kind(i) for kind in (np.float16, np.float64, np.uint8, np.bool_, np.complex64)
    ],
    "numpy strings": lambda i: np.str_(i),
    "rank 0": lambda i: (np.array(i), torch.tensor(i / 2)),
    "empty": lambda i: (np.ones((0, 3)), torch.ones(2, 0)),
    "mixed numbers": lambda i: ([1, 2.5, 3][i], [0.5, 2, True][i], [True, 2, 3][i], [1, True, np.int8(3)][i]),
    "mixed numpy scalars": lambda i: [np.float16, np.float32, np.int8][i](i),
    "mixed arrays": lambda i: np.full(2, 2049, ["int32", "float16", "int16"][i]),
    "wider arrays": lambda i: np.full(2, 2049.5, ["float16", "float32", "float16"][i]),
    "mixed tensors": lambda i: torch.ones(2, dtype=[torch.float16, torch.bfloat16, torch.uint8][i]),
    "mixed backends": lambda i: [np.ones(2, np.float16), torch.ones(2), [1, 2]][i],
    "subclasses": lambda i: (torch.ones(2).as_subclass(Marked), np.ones((2, 2)).view(np.recarray)),
    "large": lambda i: (np.full((3, 300, 300), i, np.float16), torch.full((3, 300, 300), i)),
}


@pytest.mark.parametrize("make", SAMPLES.values(), ids=list(SAMPLES))
def test_it_gives_what_default_collate_gives(make, any_path):
    samples = [make(i) for i in range(3)]
    assert_same_batch(hc.collate(samples), default_collate(samples))


@pytest.mark.parametrize("to", ["torch", "numpy"])
@pytest.mark.parametrize("dtype", sorted(set(DTYPES)))
def test_any_layout_keeps_its_bits_between_backends(backend, dtype, to, any_path):
    rng = np.random.default_rng(1)
    samples = [laid_out(rng, backend, (3, 4, 5), dtype, draw_layout(rng, backend, 3))[0] for _ in range(6)]
    batch = hc.Collator(to=to)(samples)
    assert torch.is_tensor(batch) == (to == "torch")
    assert_same(as_numpy(batch), np.stack([as_numpy(sample) for sample in samples]))


def test_numpy_bfloat16_with_nan_and_negative_zero():
    sample = np.array([0x7FC1, 0x8000], np.uint16).view(ml_dtypes.bfloat16)
    arrays, scalars = hc.collate([(sample, sample[1])] * 2)
    assert arrays.dtype == scalars.dtype == torch.bfloat16
    assert arrays.view(torch.uint16).tolist() == [[0x7FC1, 0x8000]] * 2
    assert scalars.view(torch.uint16).tolist() == [0x8000] * 2


@pytest.mark.parametrize("orders", ["<<", ">>", "<>", "><"])
def test_reversed_and_byte_swapped_arrays(orders, any_path):
    samples = [np.array([1, 2, 3], f"{order}f2")[::-1] for order in orders]
    assert_same(hc.collate(samples), torch.tensor([[3, 2, 1]] * 2, dtype=torch.float16))


def test_rows_of_a_read_only_memory_map(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(6, dtype=np.float16).reshape(3, 2))
    assert hc.collate(np.load(tmp_path / "rows.npy", mmap_mode="r")).tolist() == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize("length", [4, 300_000])
def test_a_batch_is_an_ordinary_tensor(backend, length):
    batch = hc.collate([backend.array(np.ones(length))] * 2)
    assert batch.untyped_storage().nbytes() == batch.nbytes
    assert batch.resize_(3, length).share_memory_()[:2].eq(1).all()


def test_gradients_reach_the_samples():
    sample = torch.ones(2, requires_grad=True)
    hc.Collator(dtype=torch.float16)([sample, sample]).sum().backward()
    hc.Collator(dtype=torch.float16)([torch.ones(2), sample]).sum().backward()
    assert sample.grad.tolist() == [3, 3]


def test_numpy_batches_of_scalars():
    collator = hc.Collator(to="numpy")
    for samples in ([1, 2.5], [True, False], [np.datetime64("2020-01-01")] * 2, [np.float16(1), np.int32(2)]):
        assert_same(collator(samples), np.array(samples))
    with pytest.raises(OverflowError):
        collator([2**63, 1])
    with pytest.raises(TypeError, match="sample 1 has type NoneType"):
        collator([1, None])


def test_dataclasses_are_rebuilt_without_their_checks():
    @dataclass(frozen=True, slots=True)
    class Example:
        ids: np.ndarray
        label: int

        def __post_init__(self):
            assert isinstance(self.label, int)

    samples = [Example(np.array([i, i]), i) for i in range(2)]
    batch = hc.collate(samples)
    assert (type(batch), batch.ids.tolist(), batch.label.tolist()) == (Example, [[0, 0], [1, 1]], [0, 1])
    assert samples[0].label == 0


def test_a_mapping_that_wraps_a_dict_is_not_overwritten_by_its_batch():
    class Wrapper(UserDict):
        __copy__ = None  # so that a copy shares the dict

    samples = [Wrapper(a=1), Wrapper(a=2)]
    assert hc.collate(samples)["a"].tolist() == [1, 2]
    assert samples[0].data == {"a": 1}


def test_types_registered_with_torch_are_honoured(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, set, lambda batch, collate_fn_map: set.union(*batch))
    assert hc.collate([{"tags": {1}}, {"tags": {2}}]) == {"tags": {1, 2}}


@pytest.mark.parametrize(
    ("samples", "error", "message"),
    [
        (
            [{"a": [Point(np.ones((3, n, 4)), 0)]} for n in (4, 4, 2)],
            hc.ShapeError,
            r"field 'a.0.x', sample 2 has shape \(3, 2, 4\), but sample 0 has \(3, 4, 4\)",
        ),
        ([torch.ones(2), torch.ones(2, 1)], hc.ShapeError, r"the batch, sample 1 has shape \(2, 1\)"),
        ([{"a": [1, 2]}, {"a": [1]}], hc.ShapeError, "field 'a', sample 1 has length 1, but sample 0 has 2"),
        ([{"a": 1}, {"a": 1}, {"b": 1}], KeyError, "sample 2 has no field 'a'"),
        ([{"a": 1}, None], TypeError, "sample 1 has type NoneType, but sample 0 has dict"),
        ([(1, 2), None], TypeError, "sample 1 has type NoneType, but sample 0 has tuple"),
        ([{"a": 1}, {"a": "x"}], TypeError, "field 'a', sample 1 has type str, but sample 0 has int"),
        ([{"a": np.ones(1)}, {"a": None}], TypeError, "field 'a', sample 1 has type NoneType"),
        ([{"a": None}, {"a": 1}], TypeError, "field 'a', sample 0 has type NoneType"),
        ([{"a": np.array(["x"])}], TypeError, "(?s)dtype <U1 cannot be converted to torch.*field 'a'"),
        ([{"a": 2**70}], (RuntimeError, ValueError), "(?s)Overflow.*field 'a'"),
        ({"a": [1, 2]}, TypeError, "a sequence of samples, not a dict"),
        ([], hc.ShapeError, "no samples"),
    ],
)
def test_errors_say_where(samples, error, message, any_path):
    with pytest.raises(error, match=message):
        hc.collate(samples)


@pytest.mark.parametrize("to", ["torch", "numpy"])
def test_one_fill_pads_every_field_that_has_a_length(backend, to, any_path):
    samples = [(backend.array(row, "int64"), backend.array(len(row)), 1) for row in ([4, 5, 6], [7], [])]
    ids, lengths, ones = hc.Collator(pad=-1, side="left", multiple=2, to=to)(samples)
    assert ids.tolist() == [[-1, 4, 5, 6], [-1, -1, -1, 7], [-1] * 4]
    assert (lengths.tolist(), ones.tolist()) == ([3, 1, 0], [1] * 3)


def test_a_mapping_pads_the_fields_it_names_and_those_inside_them(backend):
    def sample(n):
        ones = backend.array(np.ones((n, 3 - n)))
        return {"text": {"ids": ones, "labels": ones}, "point": Point(ones, 0), "image": backend.array([1])}

    batch = hc.Collator(pad={"text": 0, "labels": -100, "x": 0}, multiple=2)([sample(1), sample(2)])
    assert batch["text"]["ids"].tolist() == batch["point"].x.tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]
    assert batch["text"]["labels"].tolist() == [[[1, 1], [-100, -100]], [[1, -100], [1, -100]]]
    assert batch["image"].shape == (2, 1)


def test_lists_of_numbers_are_padded_as_sequences():
    samples = [
        {"ids": [], "boxes": [], "pair": [np.ones(1), 1]},
        {"ids": [1], "boxes": [[0.5, 2]], "pair": [np.ones(2), 2]},
    ]
    batch = hc.Collator(pad=0)(samples)
    assert_same(batch["ids"], torch.tensor([[0], [1]]))
    assert batch["boxes"].tolist() == [[[0, 0]], [[0.5, 2]]]
    assert [part.tolist() for part in batch["pair"]] == [[[1, 0], [1, 1]], [1, 2]]


@pytest.mark.parametrize("to", ["torch", "numpy"])
@pytest.mark.parametrize(
    "rows",
    [
        [[2**53 + 1, 2**63 + 1], [7]],
        [[2**63], [7]],
        [[[2**64, 1]], [[7]]],
        [(-1, 2**63), (7,)],
        [[True, 2**63], [7]],
        [[np.uint64(2**63 + 1)], [7]],
    ],
)
def test_integers_beyond_int64_are_refused_and_not_rounded(rows, to):
    with pytest.raises(OverflowError):
        hc.Collator(pad=0, to=to)(rows)


def test_mixed_kinds_of_large_integers_stay_exact():
    big, collator = 2**62 + 1, hc.Collator(pad=0, to="numpy")
    assert collator([[[np.uint64(big), -1]], [[np.uint64(3)]]]).tolist() == [[[big, -1]], [[3, 0]]]
    assert collator([True, np.uint64(big), -1]).tolist() == [1, big, -1]
    assert collator([[np.uint64(2**63 + 1)], []]).tolist() == [[2**63 + 1], [0]]


@pytest.mark.parametrize(
    ("name", "wrong", "right"),
    [
        ("attention_mask", 50256, 0),
        ("decoder_attention_mask", 1, 0),
        ("labels", 0, -100),
        ("token_type_ids", 50256, 0),
        ("special_tokens_mask", 0, 1),
        ("padding_mask", 50256, 0),
    ],
)
def test_one_fill_is_refused_where_it_would_be_wrong(name, wrong, right):
    samples = [{"text": {name: row}} for row in ([1, 1], [1])]
    for pad in (wrong, {"text": wrong}):
        with pytest.raises(ValueError, match=f"pad={{.*'{name}': {right}}}"):
            hc.Collator(pad=pad)(samples)
    for pad, fill in ((right, right), ({name: wrong}, wrong)):
        assert hc.Collator(pad=pad)(samples)["text"][name].tolist() == [[1, 1], [1, fill]]
    assert hc.Collator(pad=wrong)([{name: [1, 1]}] * 2)[name].tolist() == [[1, 1]] * 2
    assert hc.Collator(pad=wrong)([{name: 1}] * 2)[name].tolist() == [1, 1]


def test_a_fill_of_none_is_an_error_that_says_so():
    with pytest.raises(TypeError, match="fill of None for field 'input_ids'"):
        hc.Collator(pad={"input_ids": None})


@pytest.mark.parametrize("to", ["torch", "numpy"])
@pytest.mark.parametrize("empty", [torch.tensor([]), np.array([]), [], ()], ids=repr)
def test_an_empty_sample_takes_the_dtype_and_rank_of_the_others(backend, empty, to):
    collator = hc.Collator(pad=-1, to=to, dtype="float16")
    for boxes in (backend.array([[2**40 + 1, 2]], "int64"), [[2**40 + 1, 2]]):
        assert_same(as_numpy(collator([empty, boxes])), np.array([[[-1, -1]], [[2**40 + 1, 2]]]))
        assert_same(as_numpy(collator([boxes, empty])), np.array([[[2**40 + 1, 2]], [[-1, -1]]]))


def test_tuples_are_sequences_where_they_are_named_or_uneven_or_rows():
    samples = [
        {"a": (1, 2), "b": ((1, 2),), "c": Point(1, 2), "d": [(1, 2)]},
        {"a": (3,), "b": ((3, 4),), "c": Point(3, 4), "d": [(3, 4)]},
    ]
    named, unnamed = (hc.Collator(pad=pad)(samples) for pad in (dict.fromkeys("abcd", 0), 0))
    assert named["b"].tolist() == [[[1, 2]], [[3, 4]]]
    for batch in (named, unnamed):
        assert (batch["a"].tolist(), batch["d"].tolist()) == ([[1, 2], [3, 0]], [[[1, 2]], [[3, 4]]])
        assert batch["c"].x.tolist() == [1, 3]
    assert hc.Collator(pad=0, mask="mask")([(1, 2), (3, 4)])["input_ids"].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("pad", [0, {"item": 0}], ids=["everywhere", "inherited"])
@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([(480, 0.5), (600, 1.5)], [[480, 600], [0.5, 1.5]]),
        ([([1, 2], 7), ([3], 8)], [[[1, 2], [3, 0]], [7, 8]]),
        ([[[1, 2], 7], [[3], 8]], [[[1, 2], [3, 0]], [7, 8]]),
        ([([1, 2], [4, 5]), ([3], [6, 7])], [[[1, 2], [3, 0]], [[4, 5], [6, 7]]]),
    ],
)
def test_padding_leaves_records_as_fields(pad, records, expected):
    batch = hc.Collator(pad=pad)([{"item": {"record": record}} for record in records])
    assert [field.tolist() for field in batch["item"]["record"]] == expected
    assert [field.tolist() for field in hc.Collator(pad=0)(records)] == expected


def test_a_field_that_is_none_in_every_sample_is_carried_along():
    assert hc.collate([{"a": None, "b": ("x", None)}] * 2) == {"a": None, "b": [("x", "x"), None]}


def test_a_finished_batch_passes_through():
    batch = {"inputs": {"x": torch.ones(3, 2)}, "names": ["a", "b", "c"]}
    assert hc.collate(batch) is batch
    with pytest.raises(TypeError, match="sequence of samples"):
        hc.Collator(dtype="float16")(batch)


def test_padding_errors_name_the_field(backend):
    with pytest.raises(
        hc.ShapeError, match=r"field 'a', sample 1 has shape \(1, 1\), but sample 0 has \(2,\)"
    ):
        hc.Collator(pad=0)([{"a": backend.array([1, 2])}, {"a": backend.array([[1]])}])
    with pytest.raises((ValueError, OverflowError), match=r"(?s)-100.*field 'a'"):
        hc.Collator(pad=-100)([{"a": backend.array([1], "uint8")}])


@pytest.mark.parametrize("pad", [None, 0])
@pytest.mark.parametrize("to", ["torch", "numpy"])
@pytest.mark.parametrize("target", ["float16", "bfloat16", "float32", "float8_e4m3fn"])
def test_dtype_casts_floating_fields_only(backend, target, to, pad, any_path):
    rng = np.random.default_rng(2)
    names = ("float16", "bfloat16", "float32", "float64", "float8_e5m2")
    floats = [backend.array(rng.normal(size=9), name) for name in names]
    sample = {"floats": floats, "number": 0.5, "bytes": dense(rng, backend, (2,), "uint8"), "label": 1}
    batch = hc.Collator(dtype=target, to=to, pad=pad)([sample, sample])
    for got, x in zip(batch["floats"], floats, strict=True):
        assert_same(as_numpy(got[1]), as_numpy(backend.cast(x, target)))
    assert [as_numpy(batch[name]).dtype for name in ("number", "bytes", "label")] == [
        target,
        "uint8",
        "int64",
    ]


@pytest.mark.parametrize("dtype", ["half", np.float16, np.dtype("f2"), torch.float16])
def test_a_collator_survives_pickling(dtype):
    collator = pickle.loads(pickle.dumps(hc.Collator(pad={"x": 1}, side="left", dtype=dtype)))
    assert repr(collator) == "Collator(pad={'x': 1}, side='left', multiple=1, dtype='float16', to='torch')"
    assert collator([{"x": np.zeros(1)}, {"x": np.zeros(2)}])["x"].tolist() == [[1, 0], [0, 0]]


class Tagged(hc.Collator):
    def __init__(self, tag):
        super().__init__(pad={}, multiple=2, mask="mask")
        self.tag = tag


def test_pickles_name_the_public_path_and_a_version(monkeypatch):
    content = pickle.dumps(hc.Collator(pack=True))
    assert b"halfcat." not in content and b"version" in content
    assert "pack=True" in repr(pickle.loads(content))
    clone = copy.deepcopy(Tagged("x"))
    assert (type(clone), clone.tag, repr(clone)) == (Tagged, "x", repr(Tagged("y")))
    monkeypatch.setattr("halfcat.batches.collator.PICKLE_VERSION", 0)
    with pytest.raises(ValueError, match="newer halfcat"):
        pickle.loads(content)


def test_a_pickle_from_0_2_0_opens():
    content = (
        b"chalfcat.batches.collator\nCollator\n)\x81}(V_fills\n}Vids\nI-1\nsV_style\n"
        b"chalfcat.batches.fields\nStyle\n(NVleft\nI2\nNVnumpy\nt\x81ub."
    )
    assert pickle.loads(content)([{"ids": [7]}])["ids"].tolist() == [[-1, 7]]


@pytest.mark.parametrize(
    "options",
    [
        {"to": "jax"},
        {"pad": 0, "side": "top"},
        {"pad": 0, "multiple": 0},
        {"multiple": 8},
        {"pad": "ids"},
        {"mask": "attention_mask"},
        {"pad": 0, "mask": True},
        {"pad": 0, "pack": True},
        {"dtype": "int8"},
        {"dtype": "float17"},
    ],
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises((TypeError, ValueError), match=list(options)[-1]):
        hc.Collator(**options)


def test_numpy_batches_need_neither_torch_nor_ml_dtypes():
    code = """
        import sys
        sys.modules["torch"] = sys.modules["ml_dtypes"] = None
        import numpy as np, halfcat as hc
        batch = hc.Collator(pad=0, dtype="float16", to="numpy")([(np.ones(1), 1, "a"), (np.ones(2), 2, "b")])
        print(batch[0].dtype, batch[0].tolist(), batch[1].tolist(), batch[2])
    """
    assert run_python(code) == "float16 [[1.0, 0.0], [1.0, 1.0]] [1, 2] ('a', 'b')\n"
