"""Neuron against GPUs: which of two offers is cheaper, and whether their error bands let one tell."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from neuronscope.traces.kinds import CoreKind, PriceKind

RIVAL_KINDS: tuple[CoreKind, CoreKind] = ("neuron", "gpu")
"""These kinds of core are estimated. A device file gives only a bound, which never enters a contest of kinds."""

Certainty = Literal["clear", "overlapping", "no band", "bound"]


class Offer(NamedTuple):
    """What one set-up charges for some work. Offers that are compared must be for the same unit of work."""

    instance: str
    core_kind: CoreKind | None
    cost_usd: float
    error_band: float | None
    price_kind: PriceKind | None = None


class Contest(NamedTuple):
    """Two offers, in the order of their cost."""

    cheaper: Offer
    dearer: Offer

    @property
    def ratio(self) -> float:
        return self.dearer.cost_usd / self.cheaper.cost_usd

    @property
    def certainty(self) -> Certainty:
        """The order is clear if the cheaper offer is still so at the top of its band, with the other at its bottom."""
        cheaper, dearer = self
        if "roofline" in (cheaper.core_kind, dearer.core_kind):
            return "bound"
        if cheaper.error_band is None or dearer.error_band is None:
            return "no band"
        if bands_overlap(cheaper.cost_usd, cheaper.error_band, dearer.cost_usd, dearer.error_band):
            return "overlapping"
        return "clear"

    @property
    def mixes_price_kinds(self) -> bool:
        return {self.cheaper.price_kind, self.dearer.price_kind} == {"Capacity Block", "on-demand"}


def bands_overlap(first: float, first_band: float, second: float, second_band: float) -> bool:
    """Say whether some value lies within the relative error bands of both figures."""
    return abs(first - second) <= first * first_band + second * second_band


def contest_of(first: Offer, second: Offer) -> Contest | None:
    """Set two offers against each other. There is no contest if one is free, since the costs then have no ratio."""
    cheaper, dearer = sorted((first, second), key=lambda offer: offer.cost_usd)
    return Contest(cheaper, dearer) if cheaper.cost_usd > 0 else None


def contest_of_kinds(offers: Iterable[Offer]) -> Contest | None:
    """Set the cheapest Neuron offer against the cheapest GPU one. There is no contest if either kind has none."""
    by_cost = sorted(offers, key=lambda offer: offer.cost_usd)
    neuron, gpu = (next((offer for offer in by_cost if offer.core_kind == kind), None) for kind in RIVAL_KINDS)
    if neuron is None or gpu is None:
        return None
    return contest_of(neuron, gpu)
