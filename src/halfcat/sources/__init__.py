"""Rows that lie in many arrays, or have many lengths."""

from halfcat.sources.mapped import map_file
from halfcat.sources.ragged import Ragged
from halfcat.sources.shards import Shards

__all__ = ["Ragged", "Shards", "map_file"]
