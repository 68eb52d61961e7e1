"""What a price rests on, in words."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # The schema imports NumPy, which `--help` does without.
    from neuronscope.traces.schema import Hardware


NOT_COMPARABLE = (
    "Capacity Block and on-demand prices are not comparable: a block is reserved ahead for a fixed term, and costs "
    "less than half as much an hour on trn1.32xlarge, which has both. Give your own rates with --price."
)
BLOCK_MARK = "*"
"""In a table, this follows each cost that rests on a Capacity Block price."""


def describe_price(hardware: "Hardware") -> str:
    """Give an instance's known price, with its kind and date."""
    source = f"{hardware.price_kind}, {hardware.price_date}" if hardware.price_kind else "your price"
    return f"${hardware.usd_per_hour:,g}/h ({source})"


def mark_of(kind: str | None) -> str:
    return BLOCK_MARK if kind == "Capacity Block" else ""


def describe_rates(kinds_and_dates: list[tuple[str, str]]) -> list[str]:
    """Name each source of a table's prices, with its mark if it has one."""
    parts = []
    for kind, date in kinds_and_dates:
        mark = f" ({BLOCK_MARK})" if mark_of(kind) else ""
        parts.append(f"{kind} rates of {date}{mark}")
    return parts
