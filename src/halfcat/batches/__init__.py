"""Batches for a DataLoader.

``walk`` follows the samples' structure, ``fields`` joins each leaf, and ``results`` gives it memory.
In a worker that memory is a shared ``block``, which ``outbox`` lends, the trainer's ``inbox`` returns and
``recycling`` hands out again.
"""

from halfcat.batches.collator import Collator, collate

__all__ = ["Collator", "collate"]
