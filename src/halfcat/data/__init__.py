"""Whole batches, read straight from arrays, shards and Arrow tables.

``fields`` names the sources, ``batcher`` turns them and the options into the columns of a batch, and
``loader`` walks through them in an ``order``.
"""

from halfcat.data.dataset import ArrayDataset
from halfcat.data.loader import Loader
from halfcat.data.taking import take
from halfcat.sources import Ragged, Shards

__all__ = ["ArrayDataset", "Loader", "Ragged", "Shards", "take"]
