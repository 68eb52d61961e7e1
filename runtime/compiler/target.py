"""What the compiler asks of the core that it compiles for. The emulator's kinds of core provide it."""

from typing import Protocol

from neuronscope.runtime.compiler.program import Stage
from neuronscope.runtime.hardware.device import Device
from neuronscope.runtime.ir.graph import Graph, Node
from neuronscope.traces.settings.options import Options


class Target(Protocol):
    device: Device
    needs_static_shapes: bool
    """No shape may depend on values, so the rows of each expert must be padded."""

    def why_on_host(self, node: Node) -> str | None:
        """Say why no core of this kind can run the operator, or return None if it can."""

    def check_cast_type(self, dtype: str) -> None:
        """Raise if `--auto-cast` cannot cast to this type."""

    def kernel_costs_ns(self, stage: Stage, graph: Graph, options: Options) -> list[float]:
        """Estimate the time of each kernel alone, so that the stages of a pipeline can be balanced."""

    def send_ns(self, size_bytes: int, options: Options) -> float:
        """Return how long one stage takes to send a buffer to the next."""
