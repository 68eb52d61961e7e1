"""Neuron against GPUs, and bounds beside estimates, in words."""

from neuronscope.profiler.analysis.contest import Contest
from neuronscope.traces.kinds import CoreKind
from neuronscope.traces.units import format_usd

KIND_NAMES: dict[CoreKind | None, str] = {"neuron": "Neuron", "gpu": "GPU"}
BOUND_MARK = "roofline bound"
ONLY_A_BOUND = f"a {BOUND_MARK}, which real hardware does not reach"

_LEAST_RATIO = 1.05
"""A smaller ratio would be shown as 1.0."""


def describe_contest(contest: Contest, unit: str, condition: str = "") -> str:
    """Say in one sentence which offer is cheaper, and how sure that is.

    The costs are for one `unit`, such as "million tokens". Both offers meet `condition`, such as "at this latency".
    """
    cheaper, dearer = contest
    if contest.ratio < _LEAST_RATIO:
        claim = f"{cheaper.instance} costs about the same as {dearer.instance}"
    else:
        factor = f"{contest.ratio:.1f}" if contest.ratio < 10 else f"{contest.ratio:,.0f}"
        claim = f"{cheaper.instance} is {factor} times cheaper than {dearer.instance}"
    if condition:
        claim += f" {condition}"
    costs = f"{format_usd(cheaper.cost_usd)} against {format_usd(dearer.cost_usd)} per {unit}"
    if contest.mixes_price_kinds:
        block = cheaper if cheaper.price_kind == "Capacity Block" else dearer
        costs += f", with {block.instance} at a Capacity Block price and the other on demand"
    return f"{claim} ({costs}), {_describe_certainty(contest)}."


def _describe_certainty(contest: Contest) -> str:
    if contest.certainty == "bound":
        bounds = [offer.instance for offer in contest if offer.core_kind == "roofline"]
        return f"but {'each' if len(bounds) == 2 else bounds[0]} is only {ONLY_A_BOUND}"
    if contest.certainty == "no band":
        unbanded = [offer.instance for offer in contest if offer.error_band is None]
        lack = "neither has an error band" if len(unbanded) == 2 else f"{unbanded[0]} has no error band"
        return f"but {lack}, so that is not validated"
    bands = " and ".join(f"±{offer.error_band:.0%}" for offer in contest)
    if contest.certainty == "overlapping":
        return f"but their error bands of {bands} overlap too much to tell"
    return f"which is beyond their error bands of {bands}"


def describe_band(error_band: float | None, *, is_bound: bool) -> str:
    """Give an estimate's band for a table, or say why it has none."""
    if is_bound:
        return BOUND_MARK
    return "not validated" if error_band is None else f"±{error_band:.0%}"
