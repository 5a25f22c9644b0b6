"""A saved Hugging Face dataset of tokenised texts becomes one shuffled epoch of padded batches with masks.

There is no model: this is the CPU's part of training on a GPU.
"""

from itertools import pairwise

from whole_jobs import Job, Way, imports_done

TEXTS, LONGEST, BATCH = 40_000, 512, 32


def prepare(folder, scale):
    import datasets
    import numpy as np
    import pyarrow as pa

    rng = np.random.default_rng(0)
    lengths = rng.lognormal(5.2, 0.7, int(TEXTS * scale)).astype(np.int32).clip(1, LONGEST)
    offsets = np.cumsum([0, *lengths], dtype=np.int32)
    ids = pa.ListArray.from_arrays(offsets, rng.integers(1, 50_000, offsets[-1], np.int32))
    datasets.disable_progress_bars()
    datasets.Dataset(pa.table({"input_ids": ids})).save_to_disk(folder)


def consume(batches):
    """Sums that no shuffle changes. They read every element, as a copy to a GPU would."""
    texts = ids = tokens = 0
    for batch in batches:
        texts += len(batch["input_ids"])
        ids += batch["input_ids"].sum().item()
        tokens += batch["attention_mask"].sum().item()
    return texts, ids, tokens


def collator(folder):
    from datasets import load_from_disk
    from tokenizers import Tokenizer, models
    from torch.utils.data import DataLoader
    from transformers import DataCollatorWithPadding, PreTrainedTokenizerFast

    imports_done()
    words = Tokenizer(models.WordLevel({"<pad>": 0}))
    pad = DataCollatorWithPadding(PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>"))
    return consume(DataLoader(load_from_disk(folder), BATCH, shuffle=True, collate_fn=pad))


def mapped_table(folder):
    """The dataset's own files, without the import of datasets."""
    import pyarrow as pa

    paths = sorted(folder.glob("*.arrow"))
    return pa.concat_tables(pa.ipc.open_stream(pa.memory_map(str(path))).read_all() for path in paths)


def numpy_loop(folder):
    import numpy as np
    import pyarrow  # noqa: F401
    import torch

    imports_done()

    def view(array):
        return np.frombuffer(array.buffers()[1], np.int32)  # to_numpy would import pandas

    texts = []
    for chunk in mapped_table(folder)["input_ids"].chunks:
        values, offsets = view(chunk.values), view(chunk.offsets)[: len(chunk) + 1].tolist()
        texts += [values[start:end] for start, end in pairwise(offsets)]
    masks = np.tri(LONGEST + 1, LONGEST, -1, np.int64)

    def batch(rows):
        lengths = [len(texts[row]) for row in rows]
        ids = np.zeros((len(rows), max(lengths)), np.int64)
        for i, row in enumerate(rows):
            ids[i, : lengths[i]] = texts[row]
        mask = masks[lengths, : ids.shape[1]]
        return {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask)}

    order = torch.randperm(len(texts)).tolist()
    return consume(batch(order[first : first + BATCH]) for first in range(0, len(order), BATCH))


def halfcat(folder):
    import pyarrow  # noqa: F401
    import torch

    import halfcat as hc

    imports_done()
    options = {"pad": 0, "mask": "attention_mask", "dtype": {"input_ids": torch.int64}}
    return consume(hc.Loader(mapped_table(folder), BATCH, shuffle=True, **options))


JOB = Job(
    "Token pipeline",
    Way("datasets, `DataLoader`, `DataCollatorWithPadding`", collator),
    (Way("pyarrow, a NumPy loop", numpy_loop),),
    Way("pyarrow, `hc.Loader`", halfcat),
)
