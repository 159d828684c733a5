"""Parquet and Feather files, a few rows at a time.

Both keep a column's rows together, in groups that may be far larger than the budget. Such a group
is read in strips of columns, which wait in a scratch file to be put side by side again.
"""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

_STARTS = b"PAR1", b"ARRO", b"FEA1", b"\xff\xff\xff\xff"
_MOST_ROWS_HELD = 2**17  # of one Parquet column, which is read in pages

type Batches = Iterator[pa.RecordBatch]


def is_arrow(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(4) in _STARTS


def read_batches(source: pa.NativeFile, memory: int, scratch: Path) -> tuple[pa.Schema, Batches]:
    from pyarrow import feather, parquet

    start = source.read(4)
    source.seek(0)
    if start == b"PAR1":
        file = parquet.ParquetFile(source, pre_buffer=False, buffer_size=2**16)
        schema = file.schema_arrow
    elif start == b"ARRO":
        schema = (reader := pa.ipc.open_file(source)).schema
    else:
        is_old = start == b"FEA1"
        stream = feather.read_table(source).to_reader() if is_old else pa.ipc.open_stream(source)
        schema = stream.schema
    width = max(1, len(schema))
    step = min(2**14, max(1, memory // (64 * width)))

    def strips(rows: int) -> list[range]:
        each = max(1, memory // (128 * max(rows, 1)))
        return [range(at, min(at + each, width)) for at in range(0, width, each)]

    def sliced(batches: Iterable[pa.RecordBatch]) -> Batches:
        return (each.slice(at, step) for each in batches for at in range(0, len(each), step))

    def of_parquet() -> Batches:
        names = schema.names
        for group in range(file.num_row_groups):
            rows = min(file.metadata.row_group(group).num_rows, _MOST_ROWS_HELD)
            chosen = [names[each.start : each.stop] for each in strips(rows)]
            parts = chosen if len(set(names)) == width else [None]
            read = (file.iter_batches(step, [group], own, use_threads=False) for own in parts)
            yield from _joined(read, len(parts), schema, scratch)

    def fields(group: int, strip: range) -> pa.RecordBatch:
        options = pa.ipc.IpcReadOptions(included_fields=list(strip), use_threads=False)
        # Arrow makes room for all columns. The system's allocator leaves the others untouched.
        pool = pa.system_memory_pool()
        return pa.ipc.open_file(source, options=options, memory_pool=pool).get_batch(group)

    def of_feather() -> Batches:
        for group in range(reader.num_record_batches):
            parts = strips(len(fields(group, range(1))))
            read = (sliced([fields(group, strip)]) for strip in parts)
            yield from _joined(read, len(parts), schema, scratch)

    by_start = {b"PAR1": of_parquet, b"ARRO": of_feather}
    return schema, by_start[start]() if start in by_start else sliced(stream)


def _joined(strips: Iterator[Batches], count: int, schema: pa.Schema, scratch: Path) -> Batches:
    if count == 1:
        yield from next(strips)
        return
    with tempfile.TemporaryFile(dir=scratch) as spill:
        places, schemas = [], {}
        for number, strip in enumerate(strips):
            places.append(spill.tell())
            for batch in strip:
                plain = pa.record_batch([*map(_plain, batch.columns)], batch.schema.names)
                # Arrow's own allocator would hold on to tens of megabytes of these.
                schemas[number], body = plain.schema, plain.serialize(pa.system_memory_pool())
                spill.write(len(body).to_bytes(8))
                spill.write(body)
            pa.default_memory_pool().release_unused()
        end = places[1]
        while places[0] < end:
            columns = []
            for number, own in schemas.items():
                spill.seek(places[number])
                body = spill.read(int.from_bytes(spill.read(8)))
                columns += pa.ipc.read_record_batch(pa.py_buffer(body), own).columns
                places[number] = spill.tell()
            yield pa.record_batch(columns, schema.names)


def _plain(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
