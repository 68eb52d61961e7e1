"""Simulate each suggested change to a service, so that a finding states what it really gives."""

import dataclasses
from collections.abc import Sequence

from msgspec.structs import replace

from neuronscope.profiler.advice.subject import Change, Diagnosis, Subject
from neuronscope.profiler.advice.trials import LEAST_GAIN, LEAST_TRADED_GAIN
from neuronscope.profiler.analysis.plan import PlanDetail, PlanFinding, PlanRow
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.planning.candidate import Candidate
from neuronscope.profiler.planning.deployment import Deployment
from neuronscope.profiler.planning.diagnoses import Diagnosed, suggestions_for
from neuronscope.profiler.running.step_costs import RefusedError
from neuronscope.runtime.compiler.quantize import shipped_formats
from neuronscope.traces.settings.declaration import as_flags

TIME_SHARE = 1 / 3
"""Trials may add this share to the work of the plan itself."""
# Work is counted in nodes that are compiled and emulated, and not by the clock, so that the findings are repeatable.
_START_NODES = 70_000
"""Loading PyTorch and a model takes about as long as this many nodes."""
_CAPTURE_NODES = 6
"""Capturing one node takes about as long as this many. Most trials reuse the plan's captures."""
_SIMULATION_NODES = 10_000
"""Sizing one set-up, once its steps are emulated, takes about as long as this many."""
_SERVICE_FIELDS = {"buckets": "buckets", "chunked_prefill": "chunk_tokens", "prefix_cache": "has_prefix_cache"}


class Adviser:
    """The trials of changes to a plan's first row. It must be made as the search ends, whose work sets its budget."""

    def __init__(self, candidate: Candidate, rows: Sequence[PlanRow]) -> None:
        self._candidate = candidate
        self._rows = rows
        self._deployment = candidate.sizing.deployment
        self._graph = candidate.model.costs.graphs.graph(self._deployment.largest_shape)
        costs = candidate.model.costs
        step_nodes = (costs.emulated + _CAPTURE_NODES * len(costs.shapes)) * len(self._graph.nodes)
        search_nodes = step_nodes + len(rows) * _SIMULATION_NODES
        self._nodes_left = TIME_SHARE * (_START_NODES + search_nodes)
        self._has_tried = False

    def findings(self, detail: PlanDetail) -> tuple[PlanFinding, ...]:
        """Return the findings, ranked by gain. Those without a change that helps come last."""
        model = self._candidate.model
        diagnosed = Diagnosed(
            server=detail.server,
            load=model.service.traffic.whole(),
            history=detail.history,
            steps=self._subjects(detail),
            generates=model.generates,
        )
        tried = [self._try(suggestion.diagnosis) for suggestion in suggestions_for(diagnosed)]
        return tuple(sorted(filter(None, tried), key=lambda finding: -(finding.gain or 0)))

    def _subjects(self, detail: PlanDetail) -> list[Subject]:
        """Return the model's own program of each phase, which comes before a draft's."""
        subjects: dict[str, Subject] = {}
        for program in detail.programs:
            tables = ProgramTables(program.trace, 0, 1)
            workload = tables.record.workload
            assert workload is not None
            subject = Subject(
                tables,
                self._deployment.options,
                workload,
                self._deployment.device,
                frozenset(shipped_formats(self._graph)),
                self._graph.cache_format,
            )
            subjects.setdefault(workload.phase, subject)
        return list(subjects.values())

    def _try(self, diagnosis: Diagnosis) -> PlanFinding | None:
        """Return the finding with what its change gives, or None if it turns out not to be worth telling."""
        change = self._with_replicas(diagnosis.change or {})
        flags = {name: ",".join(map(str, value)) if name == "buckets" else value for name, value in change.items()}
        before = self._rows[0]
        if any(before.options | {"max_batch": row.options["max_batch"]} | flags == row.options for row in self._rows):
            return None  # The search has tried it, at the batch limit that suits it.
        if "max_batch" in change and self._candidate.model.fixed_batch:
            return None
        untried = PlanFinding(title=diagnosis.title, evidence=diagnosis.evidence)
        spelled = as_flags(flags)
        trial = self._changed(change, flags)
        try:
            deployment = trial.next_deployment(0)
            if deployment is None:
                return None
            if not self._spend_on(deployment):
                return replace(untried, caveat=f"{spelled} was not tried, to save time. Add it to see what it gives.")
            after = trial.row()
        except RefusedError:
            return None
        if not after.fits:
            return replace(untried, caveat=f"{spelled} was tried, and does not fit in memory.")

        gain, is_trade = _gain(before, after)
        if gain < (LEAST_TRADED_GAIN if is_trade else LEAST_GAIN):
            if diagnosis.reported_without_gain:
                return replace(untried, caveat=f"{spelled} was tried, and gives no better plan.")
            return None
        caveats = {
            "It meets the targets.": after.meets_target and not before.meets_target,
            "It still misses a target.": after.miss is not None,
            "It is still overloaded.": after.is_overloaded,
            "It does not hold at the slow end of its error band.": after.meets_target
            and after.holds_at_slow_end is False,
            "Its times are not validated.": after.error_band is None and before.error_band is not None,
            "It may cost accuracy.": diagnosis.costs_accuracy,
        }
        return replace(
            untried,
            change=spelled,
            latency_s=after.latency_s.p99,
            throughput_per_s=after.highest_rate_per_s,
            gain=gain,
            caveat=" ".join(sentence for sentence, applies in caveats.items() if applies) or None,
            row=after,
        )

    def _with_replicas(self, change: Change) -> Change:
        """Let a change of degree keep the cores that the replicas had."""
        if "tp" not in change:
            return change
        options = self._deployment.options
        ranks = change["tp"] * change.get("ep", options.ep)
        return change | {"dp": max(options.ranks * options.dp // ranks, 1)}

    def _changed(self, change: Change, flags: Change) -> Candidate:
        model = self._candidate.model
        of_service = [name for name in change if name in _SERVICE_FIELDS]
        service = dataclasses.replace(
            model.service,
            flags=model.service.flags | {name: flags[name] for name in of_service},
            **{_SERVICE_FIELDS[name]: change[name] for name in of_service},
        )
        setting = self._candidate.setting | {name: value for name, value in change.items() if name not in of_service}
        max_batch = setting.pop("max_batch", self._deployment.max_batch)
        return Candidate(dataclasses.replace(model, service=service), setting, max_batch)

    def _spend_on(self, deployment: Deployment) -> bool:
        """Take a trial's work from the budget, if that is large enough. The first trial is always made."""
        # Other options would need a step emulated merely to find the shapes, and those are the same as before.
        has_same_options = deployment.options == self._deployment.options
        shapes = (deployment if has_same_options else self._deployment).likely_shapes() | {deployment.largest_shape}
        new_shapes = {shape for shape in shapes if not deployment.model.costs.has(deployment.options, shape)}
        captures = len(new_shapes - deployment.model.costs.shapes)
        nodes = (len(new_shapes) + _CAPTURE_NODES * captures) * len(self._graph.nodes) + _SIMULATION_NODES
        if self._has_tried and nodes > self._nodes_left:
            return False
        self._has_tried = True
        self._nodes_left -= nodes
        deployment.foresee(new_shapes)
        return True


def _gain(before: PlanRow, after: PlanRow) -> tuple[float, bool]:
    """Return the factor by which a change improves what matters most, and whether something else pays for that.

    That is a missed target if there is one, then the number of instances, and then the better of rate and latency.
    """
    if after.is_overloaded and not before.is_overloaded:
        return 0, False
    if before.miss:
        return before.miss.ratio / (after.miss.ratio if after.miss else 1 / LEAST_GAIN), False
    if before.is_overloaded:
        return _ratio(after.saturated_rate_per_s, before.saturated_rate_per_s), False
    if after.miss:
        return 0, False
    if after.instances != before.instances:
        return _ratio(before.instances, after.instances), False
    gains = (
        _ratio(after.highest_rate_per_s, before.highest_rate_per_s),
        _ratio(before.latency_s.p99, after.latency_s.p99),
    )
    # A trade must gain more than it loses.
    is_trade = min(gains) < 1 / LEAST_GAIN
    return (max(gains) if gains[0] * gains[1] > 1 else 0), is_trade


def _ratio(numerator: float | None, denominator: float | None) -> float:
    return numerator / denominator if numerator and denominator else 1
