"""The rows and spans that are collected from a PyTorch profiler trace, whether of a GPU or of a CPU."""

import re
from typing import Any, NamedTuple

import msgspec

from neuronscope.profiler.measured.counting import RecordedInputs, count_operator
from neuronscope.profiler.measured.kineto import Frame, dotted_name
from neuronscope.runtime.emulator.operator_rows import Row

COLLECTIVE_NAME = re.compile(r"nccl|rccl|^c10d[.:]|^gloo[.:]", re.IGNORECASE)


class Span(NamedTuple):
    """A stretch of time for which one row kept one lane busy."""

    row: int
    lane: str
    start_us: float
    end_us: float


class RowCollector:
    """A collector of the rows of the table of operators, and of the spans in which they ran."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.spans: list[Span] = []
        self.has_shapes = False
        self._row_by_event_id: dict[int, int] = {}
        self._columns_by_call: dict[bytes, Row] = {}
        # The profiler records no dtype for a list of tensors, so that of the latest matmul is assumed.
        self._list_dtype = "fp32"

    def add_row(self, op: str, frame: Frame | None, **columns: Any) -> int:
        """Add a row, and return its index."""
        index = len(self.rows)
        row: Row = {"op": op, "kernel": index, "modelled": True}
        if frame is not None:
            row["module"] = frame.module
            row["source"] = frame.source
        self.rows.append(row | columns)
        return index

    def row_of_operator(self, frame: Frame) -> int:
        """Return the index of the row of the frame's operator. The row is added when it is first asked for."""
        event = frame.operator
        assert event is not None
        if id(event) not in self._row_by_event_id:
            op = dotted_name(event.name)
            columns = self._count(op, msgspec.json.decode(event.args, type=RecordedInputs))
            self._row_by_event_id[id(event)] = self.add_row(op, frame, modelled=frame.is_countable, **columns)
        return self._row_by_event_id[id(event)]

    def _count(self, op: str, recorded: RecordedInputs) -> Row:
        """Return the FLOPs, bytes and shapes of a call. Most calls repeat, so each distinct one is counted once."""
        if recorded.shapes is not None:
            self.has_shapes = True
        call = msgspec.json.encode((op, recorded, self._list_dtype))
        if call not in self._columns_by_call:
            self._columns_by_call[call] = count_operator(op, recorded, self._list_dtype)
        columns = self._columns_by_call[call]
        if columns.get("engine") == "tensor":
            self._list_dtype = columns["dtype"]
        return columns
