"""Padded and packed tokens from Loader and Collator, and Arrow's columns."""

import pickle

import numpy as np
import pytest
import torch
from support import assert_same

import halfcat as hc

pa, datasets, transformers = map(pytest.importorskip, ("pyarrow", "datasets", "transformers"))


def sequences(count=40, longest=70, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(1, 50, length).tolist() for length in rng.integers(0, longest, count)]


def ragged(backend, rows, dtype):
    values = backend.array([value for row in rows for value in row], dtype)
    return hc.Ragged(hc.Shards([values[:100], values[100:]]), np.cumsum([0, *map(len, rows)]))


def assert_same_dicts(got, expected):
    assert list(got) == list(expected)
    for name, value in expected.items():
        assert_same(got[name], value) if hasattr(value, "shape") else np.testing.assert_equal(
            got[name], value
        )
        assert type(got[name]) is type(value)


@pytest.mark.parametrize("to", ["torch", "numpy"])
@pytest.mark.parametrize("labelled", [False, True])
def test_packed_batches_are_those_of_transformers(backend, labelled, to, either_path):
    rows = [[], *sequences(), [7]]
    columns = {"input_ids": rows} | ({"labels": [row[::-1] for row in rows]} if labelled else {})
    samples = [{name: column[i] for name, column in columns.items()} for i in range(len(rows))]
    theirs = transformers.DataCollatorWithFlattening(
        "pt" if to == "torch" else "np", return_flash_attn_kwargs=True
    )
    fields = {name: ragged(backend, column, "uint16") for name, column in columns.items()}
    for i, batch in enumerate(hc.Loader(fields, 8, pack=True, to=to)):
        chosen = samples[8 * i : 8 * i + 8]
        arrays = [{name: backend.array(row, "int32") for name, row in sample.items()} for sample in chosen]
        for got in (batch, *map(hc.Collator(pack=True, to=to), (chosen, arrays))):
            assert_same_dicts(got, theirs(chosen))


@pytest.mark.parametrize(("side", "multiple"), [("right", 1), ("left", 8)])
def test_padding_and_its_mask(backend, side, multiple, either_path):
    rows, options = sequences(), {"side": side, "multiple": multiple}
    fields = {"labels": ragged(backend, rows, "int32"), "input_ids": ragged(backend, rows, "uint16")}
    pad = {"pad": {"input_ids": 50256, "labels": -100}, "mask": "attention_mask"}
    for i, batch in enumerate(hc.Loader(fields, 16, dtype=dict.fromkeys(fields, "int64"), **pad, **options)):
        chosen = [torch.tensor(row, dtype=torch.int64) for row in rows[16 * i : 16 * i + 16]]
        expected = {name: hc.pad_stack(chosen, fill=pad["pad"][name], **options) for name in fields}
        expected["attention_mask"] = (expected["labels"] != -100).long()
        assert_same_dicts(batch, expected)
        samples = [dict.fromkeys(fields, row) for row in rows[16 * i : 16 * i + 16]]
        assert_same_dicts(hc.Collator(**pad, **options)(samples), expected)


def test_a_mask_that_the_samples_have_is_kept_and_padded_with_zeros():
    samples = [{"input_ids": [5, 6], "attention_mask": [0, 1]}, {"input_ids": [7], "attention_mask": [1]}]
    options = {"pad": 50256, "mask": "attention_mask"}
    for batch in (
        hc.Collator(**options)(samples),
        next(iter(hc.Loader(pa.Table.from_pylist(samples), 2, **options))),
    ):
        assert batch["attention_mask"].tolist() == [[0, 1], [1, 0]]


def test_rows_of_one_length_are_packed_and_padded_too(any_path):
    tokens = np.arange(6).reshape(2, 3)
    for options in ({"pack": True}, {"pad": 9, "multiple": 4, "mask": "mask"}):
        assert_same_dicts(
            next(iter(hc.Loader(tokens, 2, **options))), hc.Collator(**options)(tokens.tolist())
        )


@pytest.mark.parametrize(
    ("samples", "error", "message"),
    [
        ([{"ids": [1]}], ValueError, "needs a field 'input_ids'"),
        ([{"input_ids": [0.5]}], TypeError, "integers.*'input_ids'"),
        ([{"input_ids": [1], "labels": 1}], TypeError, "integers.*'labels'"),
        (
            [{"input_ids": [1], "labels": [1]}, {"input_ids": [1, 2], "labels": [1]}],
            hc.ShapeError,
            "1 has 1 labels, but 2",
        ),
    ],
)
def test_what_cannot_be_packed(samples, error, message):
    with pytest.raises(error, match=message):
        hc.Collator(pack=True)(samples)
    with pytest.raises(error, match=message):
        hc.Loader(pa.Table.from_pylist(samples), 2, pack=True)


def test_arrow_columns_are_read_in_place(either_path):
    rows = sequences(30)
    table = pa.table(
        {
            "ids": rows,
            "large": pa.array(rows, pa.large_list(pa.uint16())),
            "half": np.arange(30, dtype=np.float16),
            "flag": np.arange(30) % 3 == 0,
            "fixed": pa.FixedSizeListArray.from_arrays(np.arange(90.0), 3),
            "boxes": [[[value, -value] for value in row] for row in rows],
            "even": [[i, i] for i in range(30)],
            "nothing": [None] * 30,
        }
    )
    table = pa.concat_tables([table.slice(3, 9), table.slice(0, 0), table.slice(17)])
    collator, pad = hc.Collator(pad=0), dict.fromkeys(("ids", "large", "boxes"), 0)
    for i, batch in enumerate(hc.Loader(table, 5, pad=pad)):
        expected = collator(table.slice(5 * i, 5).to_pylist())
        assert batch.pop("nothing") is expected.pop("nothing") is None
        assert {name: x.tolist() for name, x in batch.items()} == {
            name: x.tolist() for name, x in expected.items()
        }
    first = hc.ArrayDataset(table).fields.sources[2].arrays[0]
    assert first.ctypes.data == table["half"].chunk(0).buffers()[1].address + 3 * 2


def test_arrow_tensors():
    x, column = np.arange(24).reshape(2, 3, 4), pa.FixedShapeTensorArray.from_numpy_ndarray
    assert_same(hc.take(column(x), [1]), x[1:])
    with pytest.raises(TypeError, match="permuted axes"):
        hc.take(column(x.mT), [1])


def test_a_dataset_keeps_its_indices_and_its_files(tmp_path):
    rows = sequences(3000)
    columns = {"input_ids": rows, "text": ["x"] * 3000, "label": [None, *range(1, 3000)]}
    datasets.Dataset.from_dict(columns).save_to_disk(tmp_path)
    dataset = datasets.load_from_disk(tmp_path)
    with pytest.raises(TypeError, match=r"'text' \(string\)"):
        hc.Loader(dataset, 4)
    dataset = dataset.with_format(columns=["input_ids", "label"])
    with pytest.raises(ValueError, match="column 'label' has missing values"):
        hc.Loader(dataset, 4)
    with pytest.raises(TypeError, match="transform"):
        hc.Loader(dataset.with_transform(dict), 4)
    dataset = dataset.select(range(1, 3000, 100)).shuffle(0)
    changed = dataset.with_format(columns=["input_ids", "label"])
    wrapped = hc.ArrayDataset(changed)
    changed.reset_format()
    content = pickle.dumps(wrapped)
    assert len(content) < 10_000
    (batch,) = hc.Loader(pickle.loads(content), 30, pad=0)
    assert batch["label"].tolist() == list(dataset["label"])
    assert batch["input_ids"].tolist() == hc.Collator(pad=0)(list(dataset["input_ids"])).tolist()


def test_a_trainer_reaches_the_same_loss(tmp_path):
    dataset = datasets.Dataset.from_dict({"input_ids": [[1, 2, *row] for row in sequences(16, 12)]})
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

    def loss(collator):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes))
        settings = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=4, num_train_epochs=1, use_cpu=True, save_strategy="no"
        )
        return transformers.Trainer(model, settings, collator, dataset).train().training_loss

    assert loss(hc.Collator(pack=True)) == loss(
        transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    )
