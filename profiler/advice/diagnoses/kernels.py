"""Diagnoses of kernels that waste time: unfused attention, padded tiles, and optimizations that are switched off."""

from collections.abc import Iterator

from neuronscope.profiler.advice.subject import NOTABLE_SHARE, Diagnosis, Subject, layer_name, part_of_that
from neuronscope.profiler.analysis.activities import Activity, materialized_attention_rows
from neuronscope.runtime.ops import names_where
from neuronscope.traces.units import format_bytes, format_share


def materialized_attention(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest flash attention, where a module has a softmax beside batched matmuls."""
    ops = subject.tables.ops
    rows = ops[materialized_attention_rows(ops)]
    softmaxes = rows[rows["op"].isin(names_where(lambda entry: entry.gives_probabilities))]
    share = subject.share(Activity.ATTENTION, rows)
    if softmaxes.empty or not share:
        return
    # A user who asked for materialized attention is told its cost, however small.
    if share < NOTABLE_SHARE and subject.options.attention != "materialized":
        return
    evidence = (
        f"{subject.describe_cost(Activity.ATTENTION)} {subject.describe_part(Activity.ATTENTION, rows)} is "
        f"materialized: it stores every score, and moves {format_bytes(rows['hbm_bytes'].sum())}."
    )
    if (softmaxes["op"] == "neuronscope.attention_weights").any():
        yield Diagnosis("Use flash attention", evidence, activity=Activity.ATTENTION, change={"attention": "flash"})
    else:
        remedy = f" Call scaled_dot_product_attention at {softmaxes['source'].iloc[0]} instead."
        yield Diagnosis("Write attention as one fused operator", evidence + remedy, activity=Activity.ATTENTION)


def tile_padding(subject: Subject) -> Iterator[Diagnosis]:
    """Point out matmuls and convolutions whose sizes leave tiles empty, or a GPU's multiprocessors idle."""
    tables = subject.tables
    rows = tables.ops.query("limiter == 'tensor' and padded_flops > 0")
    padding_shares = 1 - rows["tensor_flops"] / rows["padded_flops"]
    wasted_s = tables.activity_times_by_row[Activity.MATMUL][rows.index] * padding_shares
    wasted_share = tables.share_of_rows(float(wasted_s.sum()))
    if wasted_share < NOTABLE_SHARE:
        return
    worst_index = wasted_s.groupby(rows["group"]).transform("sum").idxmax()
    worst = tables.groups.set_index("group").loc[rows.loc[worst_index, "group"]]
    cost = f"{subject.describe_cost(Activity.MATMUL)} {part_of_that(wasted_share / subject.share(Activity.MATMUL))}"
    filled = f"{layer_name(worst)} ({worst['shapes']}) fills {format_share(1 - padding_shares[worst_index])}"
    if subject.is_on_gpu:
        yield _idle_multiprocessors(subject, cost, filled)
        return
    sizes = "channels" if "convolution" in worst["op"] else "lengths"
    yield Diagnosis(
        "Choose sizes that fill the 128 × 128 tiles",
        f"{cost} is tile padding. {filled} of its tiles; {sizes} that are multiples of 128 fill them all.",
        activity=Activity.MATMUL,
    )


def _idle_multiprocessors(subject: Subject, cost: str, filled: str) -> Diagnosis:
    batch = subject.fitting_batch(4 * subject.batch)
    return Diagnosis(
        "Give each layer enough work to fill the GPU",
        f"{cost} is lost to idle multiprocessors and part-filled tiles. The GPU takes tiles in waves of "
        f"{subject.device.multiprocessors}, and {filled} of its waves. "
        "Larger inputs fill more of them, unless a layer is very narrow.",
        activity=Activity.MATMUL,
        change={"batch": batch} if batch > subject.batch else None,
        reported_without_gain=True,
        must_raise_throughput=True,
    )


def disabled_optimizations(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest switching fusion and overlap back on."""
    if not subject.options.fusion:
        yield Diagnosis(
            "Fuse operators",
            "With --no-fusion, each operator is a kernel and stores its result.",
            change={"fusion": True},
        )
    if not subject.options.overlap:
        yield Diagnosis(
            f"Overlap {subject.words.parts['dma']} with compute",
            f"With --no-overlap, {subject.words.all_engines} wait for every transfer.",
            change={"overlap": True},
        )
