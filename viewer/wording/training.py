"""A training step's figures, in words."""

from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.training import S_PER_DAY, TrainingFigures, TrainingRun
from neuronscope.traces.schema import ProgramRecord
from neuronscope.traces.units import format_number, format_seconds, format_usd, plural
from neuronscope.viewer.wording.figures import Figure

RUN_ASSUMPTION = "with no time for restarts, checkpoints or evaluation"


def describe_tokens(tokens: int) -> str:
    """Write a count of tokens as people type it, such as "1.5T tokens"."""
    for suffix, size in ("T", 10**12), ("B", 10**9), ("M", 10**6):
        if tokens >= size:
            return f"{tokens / size:,g}{suffix} tokens"
    return plural(tokens, "token")


def describe_days(days: float) -> str:
    """Write a long time in days, and a shorter one in hours, minutes or seconds."""
    seconds = days * S_PER_DAY
    for unit, unit_s in ("days", S_PER_DAY), ("hours", 3600), ("minutes", 60):
        if seconds >= 2 * unit_s:
            return f"{format_number(seconds / unit_s)} {unit}"
    return format_seconds(seconds)


def describe_run_usd(usd: float | None) -> str:
    return format_usd(None if usd is None else float(f"{usd:.3g}"))


def describe_run(days: float, usd: float | None) -> str:
    """Give a run's time and cost, as in "47.1 days and $778,000"."""
    return describe_days(days) if usd is None else f"{describe_days(days)} and {describe_run_usd(usd)}"


def run_figure(run: TrainingRun, band: str) -> Figure:
    remark = f"{band}; {plural(run.steps, 'step')}, {RUN_ASSUMPTION}"
    return Figure(describe_tokens(run.tokens), describe_run(run.days, run.usd), remark)


def throughput_figure(figures: TrainingFigures, record: ProgramRecord) -> Figure:
    samples = f"{format_number(record.throughput_per_s)} samples/s"
    batch = _describe_global_batch(figures, record)
    if figures.tokens_per_s is None:
        return Figure("Throughput", samples, batch)
    return Figure("Throughput", f"{format_number(figures.tokens_per_s)} tokens/s", f"{samples}; {batch}")


def _describe_global_batch(figures: TrainingFigures, record: ProgramRecord) -> str:
    assert record.workload is not None
    assert record.options is not None
    factors = [f"{record.workload.batch:,}"]
    if record.options.grad_accum > 1:
        factors.append(f"{record.options.grad_accum:,} accumulated")
    if record.replicas > 1:
        factors.append(plural(record.replicas, "replica"))
    product = f" ({' × '.join(factors)})" if len(factors) > 1 else ""
    return f"global batch {figures.global_batch:,}{product}"


def explain_timeline(program: ProgramTables) -> str:
    """Say what is particular to the timeline of a training step. Any other program gets an empty text."""
    if not program.step_parts or program.record.measured:
        return ""
    sentences = []
    if program.repeats_passes:
        sentences.append("Each pass includes its collectives.")
    if program.stages:
        sentences.append("The gaps between passes are bubbles. Choose a stage to see its lanes.")
    if program.record.replicas > 1:
        sentences.append("What the replicas exchange is pale on the link, except while the step waits for it.")
    if program.condensed_batches:
        batches = plural(program.condensed_batches, "batch")
        sentences.append(f"For {batches} in the middle, a lane has one bar for each pass, as long as it was busy.")
    return " ".join(sentences)
