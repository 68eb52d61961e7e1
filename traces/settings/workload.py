"""What one call of a program processes."""

from msgspec import Struct

PHASES = ("forward", "prefill", "decode", "train")


class Workload(Struct, frozen=True):
    phase: str = "forward"
    batch: int = 1
    seq: int | None = None
    """In decode, this is the number of tokens that one pass checks at once, where that is more than one."""
    context: int | None = None

    @property
    def unit(self) -> str:
        """Throughput is counted in this unit."""
        return "tokens" if self.phase in ("prefill", "decode") else "samples"

    @property
    def items(self) -> int:
        """One call handles this many of `unit`."""
        return self.batch * (self.seq or 1) if self.unit == "tokens" else self.batch
