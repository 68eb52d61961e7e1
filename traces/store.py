"""The `.nstrace` file: a zip of a JSON manifest and Parquet tables."""

import zipfile

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from neuronscope.traces.files import MANIFEST, PathLike, member, open_container, replace_file
from neuronscope.traces.schema import FORMAT, TABLES, Manifest, Trace


def parquet_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    return bytes(sink.getvalue())


def save_trace(trace: Trace, path: PathLike) -> None:
    with replace_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(member(MANIFEST, compress=True), msgspec.json.format(msgspec.json.encode(trace.manifest)))
        for name, table in trace.tables.items():
            archive.writestr(member(f"{name}.parquet"), parquet_bytes(table))


def load_trace(path: PathLike) -> Trace:
    with open_container(path, "nstrace", FORMAT, Manifest) as (manifest, archive):
        tables = {}
        for name, schema in TABLES.items():
            table = pq.ParquetFile(pa.BufferReader(archive.read(f"{name}.parquet"))).read()
            tables[name] = table.select(schema.names).cast(schema)
            if not set(tables[name]["program"].unique().to_pylist()) <= set(range(len(manifest.programs))):
                raise ValueError(f"its table '{name}' names a program that the manifest lacks")
        return Trace(manifest, tables)
