"""Diagnoses of kernels that waste time: unfused attention, padded tiles, and optimizations that are switched off."""

from collections.abc import Iterator

from neuronscope.profiler.advice.subject import NOTABLE_SHARE, Diagnosis, Subject, layer_name
from neuronscope.runtime.ops import names_where
from neuronscope.traces.units import format_bytes, format_share


def materialized_attention(subject: Subject) -> Iterator[Diagnosis]:
    """Suggest flash attention, where a module has a softmax beside batched matmuls."""
    ops = subject.tables.ops
    softmaxes = ops[ops["op"].isin(names_where(lambda entry: entry.gives_probabilities))]
    is_batched_matmul = ops["op"].isin(names_where(lambda entry: entry.multiplies_batches))
    matmuls = ops[ops["module"].isin(softmaxes["module"]) & is_batched_matmul]
    if matmuls.empty:
        return
    rows = ops[ops["kernel"].isin([*matmuls["kernel"], *softmaxes["kernel"]])]
    share = subject.time_share(rows)
    # A user who asked for materialized attention is told its cost, however small.
    if share < NOTABLE_SHARE and subject.options.attention != "materialized":
        return
    evidence = (
        f"Materialized attention stores every score, moves {format_bytes(rows['hbm_bytes'].sum())}, and takes "
        f"{format_share(share)} of the time."
    )
    if (softmaxes["op"] == "neuronscope.attention_weights").any():
        yield Diagnosis("Use flash attention", evidence, change={"attention": "flash"})
    else:
        remedy = f" Call scaled_dot_product_attention at {softmaxes['source'].iloc[0]} instead."
        yield Diagnosis("Write attention as one fused operator", evidence + remedy)


def tile_padding(subject: Subject) -> Iterator[Diagnosis]:
    """Point out matmuls and convolutions whose sizes leave much of the Tensor engine's tiles empty."""
    tables = subject.tables
    groups = tables.groups.query("limiter == 'tensor' and padded_flops > 0")
    padding_shares = 1 - groups["tensor_flops"] / groups["padded_flops"]
    wasted_s = groups["total_s"] * padding_shares
    if wasted_s.sum() < NOTABLE_SHARE * tables.whole_s:
        return
    worst_index = wasted_s.idxmax()
    worst = groups.loc[worst_index]
    sizes = "channels" if "convolution" in worst["op"] else "lengths"
    yield Diagnosis(
        "Choose sizes that fill the 128 × 128 tiles",
        f"Tile padding wastes {format_share(wasted_s.sum() / tables.whole_s)} of the time. {layer_name(worst)} "
        f"({worst['shapes']}) fills {format_share(1 - padding_shares[worst_index])} of its tiles; {sizes} that are "
        "multiples of 128 fill them all.",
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
            "Overlap DMA with compute",
            "With --no-overlap, the engines wait for every transfer.",
            change={"overlap": True},
        )
