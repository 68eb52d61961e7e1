"""The rows and spans that are collected from a PyTorch profiler trace, whether of a device or of a CPU."""

from array import array

import msgspec
from msgspec import Raw, Struct, field

from neuronscope.profiler.measured.counting import RecordedInputs, count_operator
from neuronscope.profiler.measured.kineto import Event, dotted_name
from neuronscope.profiler.measured.stacks import Place
from neuronscope.runtime.emulator.operator_rows import Row
from neuronscope.traces.recordings import MULTIPLYING_KINDS


class Facts(Struct, frozen=True, cache_hash=True, gc=False, omit_defaults=True):
    """What is known of a call's work. The fields are columns of the table of operators."""

    op: str
    modelled: bool
    limiter: str | None = None
    shapes: str | None = None
    dtype: str | None = None
    engine: str | None = None
    engine_dtype: str | None = None
    model_flops: int | None = None
    flops: int | None = None
    tensor_flops: int | None = None
    engine_flops: int | None = None
    min_bytes: int | None = None
    inferred_kind: str | None = None
    inferred_bound: str | None = None

    @property
    def is_counted(self) -> bool:
        return self.flops is not None

    @property
    def lacks_count(self) -> bool:
        """A collective has nothing to count."""
        return not self.is_counted and self.limiter != "link"

    @property
    def may_hide_matmuls(self) -> bool:
        return self.lacks_count and (self.inferred_kind is None or self.inferred_kind in MULTIPLYING_KINDS)


class Call(Struct, frozen=True, gc=False):
    """A row, apart from its times. Most rows repeat, in each layer or step."""

    facts: Facts
    place: Place


class _UnparsedInputs(Struct, gc=False):
    """The fields of `RecordedInputs` as text, by which a call that was already counted is recognised."""

    shapes: Raw = field(name="Input Dims", default=Raw(b"null"))
    types: Raw = field(name="Input type", default=Raw(b"[]"))
    strides: Raw = field(name="Input Strides", default=Raw(b"[]"))
    values: Raw = field(name="Concrete Inputs", default=Raw(b"[]"))


_unparsed_inputs_of = msgspec.json.Decoder(_UnparsedInputs).decode
inputs_of = msgspec.json.Decoder(RecordedInputs).decode


class RowCollector:
    """A collector of the rows of the table of operators, and of the spans in which they ran."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.issued_us = array("d")
        """The host asked for each row's work at this time."""
        self.span_rows = array("q")
        self.span_starts_us = array("d")
        self.span_lengths_us = array("d")
        self.has_shapes = False
        self._counted: dict[tuple[str, bytes, str | None], Facts] = {}

    def add_row(self, facts: Facts, place: Place, issued_us: float) -> int:
        """Add a row, and return its index."""
        self.calls.append(Call(facts, place))
        self.issued_us.append(issued_us)
        return len(self.calls) - 1

    def add_span(self, row: int, start_us: float, length_us: float) -> None:
        self.span_rows.append(row)
        self.span_starts_us.append(start_us)
        self.span_lengths_us.append(length_us)

    def count(self, operator: Event, *, is_countable: bool, list_dtype: str | None) -> Facts:
        """Return the FLOPs, bytes and shapes of a call. Each distinct call is counted once."""
        inputs = msgspec.json.encode(_unparsed_inputs_of(operator.args))
        key = (operator.name, inputs, list_dtype if b"TensorList" in inputs else None)
        if key not in self._counted:
            recorded = inputs_of(inputs)
            if recorded.shapes is not None:
                self.has_shapes = True
            op = dotted_name(operator.name)
            self._counted[key] = Facts(op, is_countable, **count_operator(op, recorded, list_dtype))
        return self._counted[key]

    def distinct_facts(self) -> list[Facts]:
        return list(dict.fromkeys(call.facts for call in self.calls))


def rows_of(calls: list[Call]) -> list[Row]:
    """Return the columns of some distinct calls.

    In a recording of training, all that is not backward or the optimizer's is forward, unless a scope marks that pass.
    """
    parts = {call.place.step_part for call in calls}
    unmarked_part = None if "forward" in parts else "forward"
    rows = []
    for call in calls:
        row: Row = msgspec.to_builtins(call.facts)
        row["module"] = ".".join(call.place.path)
        row["source"] = call.place.source
        if "backward" in parts:
            row["step_part"] = "collective" if call.facts.limiter == "link" else call.place.step_part or unmarked_part
        rows.append(row)
    return rows
