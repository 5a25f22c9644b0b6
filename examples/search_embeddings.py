"""Searches float16 embeddings that lie in several files, and checks the neighbours against float64.

    python examples/search_embeddings.py            # synthetic embeddings
    python examples/search_embeddings.py --model sentence-transformers/all-MiniLM-L6-v2

With a model, which needs transformers, it embeds the sentences of the help texts that come with Python.
"""

import argparse
import re
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import halfcat as hc

QUESTIONS = [
    "How do I leave a loop early?",
    "What happens when a key is missing from a dictionary?",
    "Can a function change a variable outside of it?",
]


def embed(name, texts):
    """The mean of the tokens' last hidden states."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model, parts = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name), []
    for first in range(0, len(texts), 64):
        tokens = tokenizer(texts[first : first + 64], padding=True, truncation=True, return_tensors="pt")
        with torch.inference_mode():
            states, mask = model(**tokens).last_hidden_state, tokens["attention_mask"][..., None]
        parts.append(((states * mask).sum(1) / mask.sum(1)).numpy())
    return hc.cat(parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="the name or folder of a transformers model")
    model, sentences = parser.parse_args().model, []
    if model:
        text = " ".join(" ".join(topics.values()).split())
        sentences = sorted(
            set(re.findall(r"(?<=\. )[A-Z][^.>|=*]{30,200}\.", text)), key=lambda s: (len(s), s)
        )
        corpus, queries = (
            embed(model, sentences),
            embed(model, QUESTIONS + sentences[:: len(sentences) // 60]),
        )
    else:
        rng = np.random.default_rng(0)
        corpus, queries = (20 * rng.standard_normal((count, 384), np.float32) for count in (50_000, 64))
    corpus = hc.math.astype(corpus, np.float16)

    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"embeddings-{i}.npy") for i in range(4)]
        for path, shard in zip(paths, np.array_split(corpus, len(paths)), strict=True):
            np.save(path, shard)
        hc.math.nearest(corpus[:1], queries[0], 1)  # the first call ever compiles its kernels
        start = time.perf_counter()
        scores, rows = hc.math.nearest(hc.files.open(paths), queries, 10)
        print(
            f"searched {len(corpus)} rows for {len(queries)} queries in {time.perf_counter() - start:.3f} s"
        )

    wide = corpus.astype(np.float64)
    exact = np.argsort(-(queries @ wide.T) / np.linalg.norm(wide, axis=1), stable=True)[:, :10]
    print(f"{(rows == exact).all(1).sum()} of {len(queries)} queries have the neighbours that float64 gives")
    for i, question in enumerate(QUESTIONS if model else []):
        print(f"\n{question}\n  {scores[i, 0]:.2f} {sentences[rows[i, 0]]}")


if __name__ == "__main__":
    main()
