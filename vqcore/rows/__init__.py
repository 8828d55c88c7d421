"""Where rows come from: memory, memory maps, chunks, and shards on disk."""

from vqcore.rows.arrays import Array, Data, as_rows, as_tensor

__all__ = ["Array", "Data", "as_rows", "as_tensor"]
