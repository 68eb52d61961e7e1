"""A diffusion pipeline's headline and figures, in words."""

from neuronscope.profiler.analysis.images import ImageFigures
from neuronscope.traces.units import (
    UNKNOWN,
    format_bytes,
    format_number,
    format_seconds,
    format_share,
    format_usd,
    plural,
)
from neuronscope.viewer.wording.figures import Figure
from neuronscope.viewer.wording.prices import describe_price

PROGRAM_COLUMNS = ("Program", "Batch", "Calls", "Latency", "In all", "Share", "Weights")
LEAD_IN = "One call of the program with the most time:"
_GUIDANCE = {
    "pair": "the guidance pair in one batch",
    "split": "the guidance pair side by side",
    "serial": "the guidance pair in two calls",
    "none": "no guidance pair",
}


def describe_workload(image: ImageFigures) -> str:
    diffusion = image.diffusion
    size = f"{diffusion.width} × {diffusion.height}"
    parts = [size, plural(diffusion.steps, "step"), f"batch {diffusion.batch}"]
    return " · ".join([*parts, _GUIDANCE.get(diffusion.guidance, diffusion.guidance)])


def verdict(image: ImageFigures) -> str:
    """Return a headline such as "Fits. 2.1 s an image; 93% of it is 51 calls of unet"."""
    batch, main = image.diffusion.batch, image.main
    made = "an image" if batch == 1 else f"for {plural(batch, 'image')}"
    share = format_share(image.share_of(main))
    calls = f"{plural(main.calls, 'call')} of {main.record.name}"
    return f"Fits. {format_seconds(image.latency_s)} {made}; {share} of it is {calls}."


def describe_target(image: ImageFigures) -> str | None:
    if image.meets_target is None:
        return None
    outcome = "meets" if image.meets_target else "misses"
    return f"It {outcome} the target of {format_seconds(image.diffusion.max_latency_s)}."


def figure_rows(image: ImageFigures) -> list[Figure]:
    hardware = image.main.record.hardware
    fullest = image.fullest
    band = "not validated" if image.error_band is None else f"±{image.error_band:.0%}"
    pace = "one batch at a time" if image.replicas == 1 else f"{image.replicas} replicas, each one batch at a time"
    cost = Figure("Cost", UNKNOWN, f"{hardware.instance} has no known price")
    if image.usd_per_image is not None:
        cost = Figure(
            "Cost", format_usd(1000 * image.usd_per_image), f"per 1,000 images, at {describe_price(hardware)}"
        )
    memory = (
        f"{format_bytes(fullest.summary.peak_memory_bytes)} of {format_bytes(fullest.summary.memory_capacity_bytes)}"
    )
    return [
        Figure("Latency", format_seconds(image.latency_s), f"{band}; the sum of all calls"),
        Figure("Throughput", f"{format_number(image.images_per_s)} images/s", pace),
        cost,
        Figure("Memory", memory, f"all components, while {fullest.record.name} runs"),
    ]


def program_rows(image: ImageFigures) -> list[tuple[str, ...]]:
    """Return the cells of each program, under `PROGRAM_COLUMNS`."""
    rows: list[tuple[str, ...]] = []
    for program in image.programs:
        record = program.record
        copies = record.replicas // image.replicas
        batch = str(record.items) if copies == 1 else f"{copies} × {record.items}"
        times = (format_seconds(program.whole_s), format_seconds(program.total_s))
        share = format_share(image.share_of(program))
        rows.append((record.name, batch, f"{program.calls:,}", *times, share, format_bytes(record.weight_bytes)))
    return rows
