"""Where rows come from: memory, memory maps, chunks, and shards on disk.

`as_rows` gives them all as one tensor. `open_rows` and `Shards` give a `Rows`, which reads them a
block at a time.
"""

from vqcore.rows.arrays import Array, Data, as_tensor
from vqcore.rows.opening import as_rows, open_rows
from vqcore.rows.source import Layout, Rows

__all__ = ["Array", "Data", "Layout", "Rows", "as_rows", "as_tensor", "open_rows"]
