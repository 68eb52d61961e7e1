"""The `.nstrace` file: a zip of a JSON manifest and Parquet tables."""

import zipfile
from collections.abc import Sequence
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from neuronscope.traces.checks import check_trace
from neuronscope.traces.errors import FileError
from neuronscope.traces.files import MANIFEST, PathLike, as_damage, member, open_container, read_member, replace_file
from neuronscope.traces.migration import ADDED_IN_FORMAT_2, from_format_1
from neuronscope.traces.notes import encode_note
from neuronscope.traces.schema import FORMAT, INFERRED_COLUMNS, TABLES, Manifest, Trace
from neuronscope.traces.units import GIB

MAX_ROWS = 50_000_000
MAX_TABLE_BYTES = 4 * GIB

# Besides its own errors, PyArrow raises OSError for broken metadata or pages, KeyError for a column that is missing or
# repeated, and UnicodeDecodeError for a column's name.
PARQUET_ERRORS = (pa.ArrowException, OSError, KeyError, UnicodeDecodeError)


def parquet_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    return bytes(sink.getvalue())


def _stored_manifest(manifest: Manifest) -> bytes:
    """Encode a manifest. The unknown options and workload of a measurement are stored as empty objects."""
    document = msgspec.to_builtins(manifest, enc_hook=encode_note)
    for program in document["programs"]:
        program["options"] = program["options"] or {}
        program["workload"] = program["workload"] or {}
    return msgspec.json.format(msgspec.json.encode(document))


def _loaded_manifest(stored: Manifest) -> Manifest:
    """Make a measurement's options and workload unknown again, since empty objects are decoded as the defaults."""
    if stored.origin == "emulated":
        return stored
    programs = tuple(replace(program, options=None, workload=None) for program in stored.programs)
    return replace(stored, programs=programs)


def save_trace(trace: Trace, path: PathLike) -> None:
    with replace_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(member(MANIFEST, compress=True), _stored_manifest(trace.manifest))
        for name, table in trace.tables.items():
            archive.writestr(member(f"{name}.parquet"), parquet_bytes(table))


def read_parquet(source: Any, name: str, columns: Sequence[str] | None = None) -> pa.Table:
    """Read a table, or those of `columns` that it has.

    A few bytes of Parquet can stand for any number of rows, so the size is checked first.
    """
    file = pq.ParquetFile(source)
    groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
    rows = max(file.metadata.num_rows, sum(group.num_rows for group in groups))
    size_bytes = sum(group.total_byte_size for group in groups)
    if rows > MAX_ROWS or size_bytes > MAX_TABLE_BYTES:
        raise FileError(
            f"The table {name} is past the limit of {MAX_ROWS:,} rows or {MAX_TABLE_BYTES // GIB} GiB. Record a "
            f"shorter run."
        )
    if columns is not None:
        columns = [column for column in columns if column in file.schema_arrow.names]
    return file.read(columns)


def _read_table(archive: zipfile.ZipFile, name: str, path: PathLike, absent: Sequence[str]) -> pa.Table:
    """Read one table. Those of its columns that are `absent` from the file's format are left empty."""
    schema = TABLES[name]
    stored = read_member(archive, f"{name}.parquet")
    with as_damage(*PARQUET_ERRORS):
        table = read_parquet(pa.BufferReader(stored), f"{name} of {path}", schema.names)
        for column in schema.names:
            if column in absent or (column in INFERRED_COLUMNS and column not in table.column_names):
                table = table.append_column(column, pa.nulls(len(table)))
        table = table.select(schema.names).cast(schema)
        table.validate(full=True)  # Reading alone does not check that text is UTF-8.
    return table


def load_trace(path: PathLike) -> Trace:
    """Read a `.nstrace` file, and check that its content is consistent."""
    with open_container(path, "nstrace", FORMAT, Manifest) as (manifest, archive):
        is_format_1 = manifest.format == 1
        absent = ADDED_IN_FORMAT_2 if is_format_1 else ()
        tables = {name: _read_table(archive, name, path, absent) for name in TABLES}
        trace = Trace(replace(_loaded_manifest(manifest), format=FORMAT), tables)
        check_trace(trace)
        return from_format_1(trace) if is_format_1 else trace
