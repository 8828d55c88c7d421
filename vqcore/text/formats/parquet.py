"""The records of a Parquet file, a few at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vqcore.errors import UserError
from vqcore.text.choices import UnclearData
from vqcore.text.formats.records import Reading, Records
from vqcore.text.formats.tables import Table
from vqcore.text.sources.decoding import MAX_LINE
from vqcore.text.sources.files import Source

_BATCH_ROWS = 256
_BUFFER_BYTES = 1 << 16  # without a buffer, pyarrow loads a whole row group


def read(source: Source, reading: Reading) -> Records:
    return Table(reading).from_items(_rows(source), "record")


def _rows(source: Source) -> Iterator[tuple[int, dict[str, Any]]]:
    """A column that cannot hold text, such as one of images, is named but not read."""
    with _open(source) as file:
        blank, number = dict.fromkeys(file.schema_arrow.names), 0
        for batch in _batches(file):
            for record in batch.to_pylist():
                number += 1
                if batch.nbytes > MAX_LINE and len(str(record)) > MAX_LINE:
                    raise UserError(
                        f"{source.label}, record {number}: over the limit of "
                        f"{MAX_LINE:,} characters"
                    )
                yield number, blank | record


def unpacked_sizes(source: Source, room: int) -> Iterator[int]:
    """In pieces, so that the caller can stop once there is no room."""
    with _open(source) as file:
        wanted = tuple(f"{name}." for name in _wanted_columns(file))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        chunks = (group.column(index) for group in groups for index in range(group.num_columns))
        stated = sum(
            chunk.total_uncompressed_size
            for chunk in chunks
            if f"{chunk.path_in_schema}.".startswith(wanted)
        )
        # A value that comes often is stored once, so the stated size is only a lower bound.
        yield from [stated] if stated > room else (batch.nbytes for batch in _batches(file))


@contextmanager
def _open(source: Source) -> Iterator[Any]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UnclearData(
            f"{source.label} is Parquet, which needs a package: pip install pyarrow "
            "(vqcore's parquet extra)"
        ) from None
    with source.seekable() as stream:
        try:
            yield pyarrow.parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        except UserError:
            raise
        except (pyarrow.ArrowException, OverflowError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise UserError(f"cannot read {source.label} as Parquet: {reason}") from error


def _batches(file: Any) -> Iterator[Any]:
    return file.iter_batches(_BATCH_ROWS, columns=_wanted_columns(file), use_threads=False)


def _wanted_columns(file: Any) -> list[str]:
    """Those with text, and the numbers and times that may group or order the rows."""
    from pyarrow import types

    def leaves(kind: Any) -> list[str]:
        if types.is_dictionary(kind):
            return leaves(kind.value_type)
        inner = [
            leaf for index in range(kind.num_fields) for leaf in leaves(kind.field(index).type)
        ]
        return inner or [str(kind)]

    def is_wanted(kind: Any) -> bool:
        kind = kind.value_type if types.is_dictionary(kind) else kind
        names = " ".join(leaves(kind))
        is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_temporal(kind)
        return is_number or types.is_decimal(kind) or ("string" in names and "binary" not in names)

    return [field.name for field in file.schema_arrow if is_wanted(field.type)]
