"""The flags by which `plan` takes a load, a server's settings and the targets, in Python too."""

import re
from dataclasses import asdict, dataclass
from math import nan
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from neuronscope.traces.errors import InputError
from neuronscope.traces.settings.declaration import Choice, Count, flag_of
from neuronscope.traces.units import parse_seconds, parse_share

if TYPE_CHECKING:
    from neuronscope.profiler.planning.load import Lengths
    from neuronscope.profiler.planning.service import Service, Speculation
    from neuronscope.profiler.planning.traffic import Traffic
    from neuronscope.profiler.sweep.points import Grid

TARGET_FLAGS = ("max_ttft", "max_tpot", "max_latency")
DEFAULT_GUESSES = 4
MOST_RATE_PER_S = 1e7
_TOKENS = Count("", most=2**24, why_limited="No model has so many positions.")
_USERS = Count("", most=100_000, why_limited="Give so large a load with --rate.")
_BATCH = Count("", most=4096, why_limited="No server runs so many at once.")
_GUESSES = Count("", most=64, why_limited="So many guesses never hold.")
_REMEDIES = {
    "batch": "The server makes its own batches, up to --max-batch.",
    "seq": "Give the requests' length with --prompt-tokens.",
    "prompt": "Give the requests' length with --prompt-tokens.",
    "context": "Size the cache with --max-len.",
    "microbatches": "The server runs whole batches.",
    "nodes": "It finds the number of instances itself, and a replica stays within one.",
    "image_size": "Prompts with images are not planned.",
}


def _flag(metavar: str, text: str, panel: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel=panel)


@dataclass(frozen=True)
class ServiceFlags:
    rate: Annotated[str | None, _flag("R", "Requests a second.", "Load")] = None
    arrivals: Annotated[str | None, _flag("poisson|even", "How they arrive. Default: poisson.", "Load")] = None
    concurrency: Annotated[str | None, _flag("N", "Users who each wait for their answer.", "Load")] = None
    requests: Annotated[str | None, _flag("FILE", "A recorded load, as CSV or JSON lines.", "Load")] = None
    prompt_tokens: Annotated[str | None, _flag("N", "A length, or a range such as 500-1500.", "Load")] = None
    output_tokens: Annotated[str | None, _flag("N", "A length, or a range.", "Load")] = None
    max_batch: Annotated[str | None, _flag("N,N…", "Requests that a replica runs at once.", "Server")] = None
    max_len: Annotated[
        str | None, _flag("N", "Tokens in a request, with its output. Default: the longest.", "Server")
    ] = None
    buckets: Annotated[
        str | None, _flag("auto|none|N,N…", "Neuron's compiled lengths. none pads all to --max-len.", "Server")
    ] = None
    chunked_prefill: Annotated[str | None, _flag("N", "Read prompts in chunks of this length.", "Server")] = None
    prefix_cache: Annotated[
        bool, Option("--prefix-cache", help="Reuse the cache of earlier prompts.", rich_help_panel="Server")
    ] = False
    draft: Annotated[str | None, _flag("MODEL", "Speculate with this smaller model.", "Server")] = None
    speculation_length: Annotated[str | None, _flag("N", "Guesses for each step. Default: 4.", "Server")] = None
    acceptance: Annotated[str | None, _flag("RATE", "The share of guesses assumed to hold.", "Server")] = None
    max_ttft: Annotated[str | None, _flag("TIME", "The p99 time to the first token.", "Targets")] = None
    max_tpot: Annotated[str | None, _flag("TIME", "The p99 of a request's time for each token.", "Targets")] = None
    max_latency: Annotated[str | None, _flag("TIME", "The p99 time to a request's end.", "Targets")] = None


def service_of(flags: ServiceFlags) -> "Service":
    """Check the flags, and read the file of requests if they name one."""
    from neuronscope.profiler.analysis.plan import Targets
    from neuronscope.profiler.planning.service import Service

    given = {name: value for name, value in asdict(flags).items() if value not in (None, False)}
    targets = {
        f"{name.removeprefix('max_')}_s": parse_seconds(flag_of(name), given[name])
        for name in TARGET_FLAGS
        if name in given
    }
    batches = given.pop("max_batch", None)
    return Service(
        targets=Targets(**targets),
        max_batches=() if batches is None else _counts(_BATCH, "max_batch", batches),
        max_len=_count(_TOKENS, "max_len", flags.max_len),
        buckets=_buckets(flags.buckets),
        chunk_tokens=_count(_TOKENS, "chunked_prefill", flags.chunked_prefill),
        has_prefix_cache=flags.prefix_cache,
        speculation=_speculation(flags),
        traffic=_traffic(flags),
        flags=given,
    )


def grid_of(lists: dict[str, list[Any]], service: "Service") -> "Grid":
    """Return the set-ups to try. With targets, the instances and degrees that are not given are searched."""
    from neuronscope.profiler.sweep.points import Grid

    for name, remedy in _REMEDIES.items():
        if name in lists:
            raise InputError(f"plan does not take {flag_of(name)}. {remedy}")
    if {phase.lower() for phase in lists.get("phase", ())} - {"forward"}:
        raise InputError("plan runs prefill and decode itself. Leave out --phase, or give forward for an embedder.")
    if not service.targets.given:
        return Grid(lists)
    return Grid({"instance": ["all"]} | lists, searches_degrees=True)


def _count(kind: Count, name: str, text: str | None) -> int | None:
    return None if text is None else _whole_number(kind, name, text)


def _whole_number(kind: Count, name: str, text: str) -> int:
    return kind.parse(name, int(text) if re.fullmatch(r"\s*[0-9]{1,12}\s*", text) else text)


def _counts(kind: Count, name: str, text: str) -> tuple[int, ...]:
    return tuple(sorted({kind.parse(name, value) for value in kind.split_list(name, text)}))


def _buckets(text: str | None) -> tuple[int, ...] | None:
    if text is None or text.lower() == "auto":
        return None
    return () if text.lower() == "none" else _counts(_TOKENS, "buckets", text)


def _lengths(name: str, text: str | None) -> "Lengths | None":
    from neuronscope.profiler.planning.load import Lengths

    if text is None:
        return None
    if name == "output_tokens" and text.strip() == "0":
        return Lengths(0, 0)
    found = re.fullmatch(r"([^-]+)-([^-]+)", text)
    least, most = (_whole_number(_TOKENS, name, end) for end in (found.groups() if found else (text, text)))
    if least > most:
        raise InputError(f"{flag_of(name)} takes the shorter length first, as in {most}-{least}.")
    return Lengths(least, most)


def _rate(text: str) -> float:
    try:
        rate_per_s = float(text.removesuffix("/s"))
    except ValueError:
        rate_per_s = nan
    if not 1 / MOST_RATE_PER_S <= rate_per_s <= MOST_RATE_PER_S:
        raise InputError(f"--rate takes requests a second, such as 20 or 0.5, up to ten million, and not '{text}'.")
    return rate_per_s


def _traffic(flags: ServiceFlags) -> "Traffic":
    from neuronscope.profiler.planning.request_files import read_requests
    from neuronscope.profiler.planning.traffic import Traffic

    if [flags.rate, flags.concurrency, flags.requests].count(None) != 2:
        raise InputError("Give the load by exactly one of --rate R, --concurrency N and --requests FILE.")
    if flags.arrivals is not None and flags.rate is None:
        raise InputError("--arrivals spaces the requests of --rate. Leave it out.")
    if flags.requests is not None:
        if flags.prompt_tokens is not None or flags.output_tokens is not None:
            raise InputError("--requests gives each request's lengths. Leave out --prompt-tokens and --output-tokens.")
        return Traffic(recording=read_requests(Path(flags.requests)))
    return Traffic(
        rate_per_s=None if flags.rate is None else _rate(flags.rate),
        arrivals=Choice("", choices=("poisson", "even")).parse("arrivals", flags.arrivals or "poisson"),
        users=_count(_USERS, "concurrency", flags.concurrency),
        prompt=_lengths("prompt_tokens", flags.prompt_tokens),
        output=_lengths("output_tokens", flags.output_tokens),
    )


def _speculation(flags: ServiceFlags) -> "Speculation | None":
    from neuronscope.profiler.planning.service import Speculation

    if flags.draft is None:
        if flags.speculation_length is not None or flags.acceptance is not None:
            raise InputError("--speculation-length and --acceptance need --draft MODEL.")
        return None
    if flags.acceptance is None:
        raise InputError("--draft needs --acceptance, such as 0.7. `generate` with the real weights measures it.")
    return Speculation(
        draft=flags.draft,
        guesses=_count(_GUESSES, "speculation_length", flags.speculation_length) or DEFAULT_GUESSES,
        acceptance=parse_share("--acceptance", flags.acceptance),
    )
