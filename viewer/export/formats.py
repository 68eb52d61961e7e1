"""Each `--output-format` of `view`."""

import io
import json
from pathlib import Path
from typing import TextIO

import pyarrow as pa

from neuronscope.profiler.analysis.aws_summary import aws_summary
from neuronscope.profiler.analysis.tables import Analysis
from neuronscope.traces.files import replace_file, write_text
from neuronscope.traces.store import parquet_bytes
from neuronscope.viewer.export.chrome import export_chrome_trace
from neuronscope.viewer.export.spreadsheet import for_terminal, to_csv
from neuronscope.viewer.report.page import render_report
from neuronscope.viewer.terminal.blocks import make_console
from neuronscope.viewer.terminal.summary import print_summary


def print_view(analysis: Analysis, output_format: str, stream: TextIO) -> None:
    """Print one of the formats that are text: summary-text, csv, json or summary-json."""
    if output_format == "summary-text":
        print_summary(make_console(file=stream), analysis)
    elif output_format == "csv":
        stream.write(for_terminal(to_csv(analysis.ops)))
    elif output_format == "json":
        print(analysis.to_json(), file=stream)
    else:
        print(json.dumps(aws_summary(analysis)), file=stream)


def write_view(analysis: Analysis, output_format: str, path: Path) -> None:
    """Write any of the formats to a file."""
    if output_format == "html":
        write_text(path, render_report(analysis))
    elif output_format in ("chrome", "perfetto"):
        export_chrome_trace(analysis, path)
    elif output_format == "csv":
        write_text(path, to_csv(analysis.ops))
    elif output_format == "parquet":
        table = pa.Table.from_pandas(analysis.ops, preserve_index=False)
        with replace_file(path) as file:
            file.write(parquet_bytes(table))
    else:
        text = io.StringIO()
        print_view(analysis, output_format, text)
        write_text(path, text.getvalue())
