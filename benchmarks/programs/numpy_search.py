"""float16 embeddings are normalised and searched in NumPy. There is no torch."""

import numpy as np
from outcome import print_outcome


def main():
    rng = np.random.default_rng(0)
    vectors = (rng.random((50_000, 384), np.float32) - 0.5).astype(np.float16)
    vectors /= np.sqrt((vectors * vectors).sum(axis=1, keepdims=True))
    for query in vectors[:20]:
        scores = vectors @ query
        yield np.argsort(scores, kind="stable")[-10:]


print_outcome(main)
