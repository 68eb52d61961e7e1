"""`sweep` and `plan`, as the Python API gives them."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from neuronscope.profiler.planning import search as plan_search
from neuronscope.profiler.sweep import search as sweep_search
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.traces.errors import InputError, unknown_name
from neuronscope.traces.files import PathLike, write_text
from neuronscope.traces.settings.declaration import Repeated, declared_options
from neuronscope.traces.settings.options import Options
from neuronscope.traces.units import parse_count, parse_seconds
from neuronscope.viewer.api.notebooks import framed
from neuronscope.viewer.api.service_flags import TARGET_FLAGS, ServiceFlags, grid_of, service_of
from neuronscope.viewer.export import plan_csv
from neuronscope.viewer.export import sweep as sweep_export
from neuronscope.viewer.report.plan import render_plan
from neuronscope.viewer.report.sweep import render_sweep
from neuronscope.viewer.wording import plan as plan_wording
from neuronscope.viewer.wording import sweep as sweep_wording

_LISTED = declared_options(Request) | declared_options(Options)
_SERVICE_FLAGS = tuple(flag.name for flag in fields(ServiceFlags))


class Ranking:
    """The set-ups that `sweep` or `plan` compared."""

    def __init__(self, answer: str, notes: list[str], rows: pd.DataFrame, render: Callable[[], str]) -> None:
        self._answer = answer
        self._notes = notes
        self._rows = rows
        self._render = render

    @property
    def answer(self) -> str:
        """The answer names the best set-up, or else the nearest and what stops it."""
        return self._answer

    @property
    def notes(self) -> list[str]:
        """The notes say what to know before acting on the answer."""
        return list(self._notes)

    @property
    def rows(self) -> pd.DataFrame:
        """The table has a row for each set-up, best first, with the columns of the command's CSV."""
        return self._rows.infer_objects()

    def export_html(self, path: PathLike) -> None:
        """Write the report, as one file that opens offline."""
        write_text(path, self._render())

    def _repr_html_(self) -> str:
        return framed(self._render())

    def __repr__(self) -> str:
        return f"<Ranking (emulated): {self._answer}>"


def sweep(
    model: PathLike | None = None,
    *,
    max_latency: str | float | None = None,
    global_batch: int | None = None,
    tokens: str | float | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> Ranking:
    """Find the cheapest set-up, as `neuron-profile sweep` does. Each of the `options` takes a value or a list."""
    name, lists = _name_of(model), _lists_of(options)
    max_latency_s = None if max_latency is None else parse_seconds("--max-latency", _time_text(max_latency))
    training_tokens = None if tokens is None else parse_count("--tokens", str(tokens))
    set_ups = sweep_search.search_of(name, lists, _plain(global_batch), training_tokens)
    result = sweep_search.sweep(set_ups, max_latency_s, scheduler, _quietly, in_process=True)
    if not result.is_complete:
        raise KeyboardInterrupt  # Otherwise Ctrl-C could not stop a loop of sweeps.
    own = {"max_latency": max_latency, "global_batch": global_batch, "tokens": tokens}
    notes = [*(caveat.text for caveat in sweep_wording.caveats(result)), sweep_wording.describe_prices(result)]
    render = partial(render_sweep, result, _call("sweep", name, options | own))
    return Ranking(sweep_wording.verdict(result), notes, sweep_export.as_table(result), render)


def plan(
    model: PathLike | None = None, *, advice: bool = True, scheduler: str | None = None, **options: Any
) -> Ranking:
    """Find what to rent for a load, as `neuron-profile plan` does. The `options` are named after its flags."""
    name = _name_of(model)
    lists = _lists_of(options, other_names=_SERVICE_FLAGS)
    given = {flag: _flag_value(flag, options[flag]) for flag in _SERVICE_FLAGS if options.get(flag) is not None}
    service = service_of(ServiceFlags(**given))
    grid = grid_of(lists, service)
    result = plan_search.plan(
        name, grid, service, _quietly, scheduler=scheduler, in_process=True, wants_detail=True, advice=advice
    )
    if not result.is_complete:
        raise KeyboardInterrupt
    notes = [*(caveat.text for caveat in plan_wording.caveats(result)), plan_wording.describe_prices(result)]
    render = partial(render_plan, result, _call("plan", name, options))
    return Ranking(plan_wording.verdict(result), notes, plan_csv.as_table(result), render)


def _quietly(_step: str, _done: int, _total: int) -> None:
    """A library shows no progress."""


def _name_of(model: object) -> str | None:
    if model is None:
        return None
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            f"A search builds the model for each shape, so it takes a name, and not a {type(model).__name__}. Give a "
            "Hugging Face id, a folder, file.py:name, or the .nsprog that trace(...).save() writes."
        )
    return os.fspath(model)


def _plain(value: Any) -> Any:
    """Turn a NumPy number, such as a DataFrame's cell, into Python's own."""
    return value.item() if isinstance(value, np.generic) else value


def _values(name: str, given: Any) -> list[Any]:
    if isinstance(given, Mapping):
        return [f"{key}={value}" for key, value in given.items()]  # As in price={"inf2.xlarge": 0.5}.
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    values = [_plain(value) for value in (given if is_list else [given])]
    if not values or None in values:
        raise InputError(f"{name} takes a value or a list of values, and not {given!r}.")
    return values


def _lists_of(options: dict[str, Any], other_names: tuple[str, ...] = ()) -> dict[str, list[Any]]:
    """Return the values to try for each option of `run`. A text is read as the command line reads it."""
    lists = {}
    for name, given in options.items():
        if name in other_names or given is None:
            continue
        if name not in _LISTED:
            raise unknown_name("option", name, [*_LISTED, *other_names])
        option = _LISTED[name]
        if isinstance(option, Repeated):
            is_text = isinstance(given, str)
            lists[name] = option.split_list(name, [given]) if is_text else list(map(str, _values(name, given)))
        elif isinstance(given, str):
            lists[name] = option.split_list(name, given)
        else:
            lists[name] = _values(name, given)
    return lists


def _time_text(time: Any) -> str:
    """Spell a number of seconds as the command line takes it."""
    return f"{np.format_float_positional(float(time), trim='-')}s" if isinstance(time, Real) else str(time)


def _flag_value(name: str, given: Any) -> Any:
    if name == "prefix_cache":
        return bool(given)
    if name in TARGET_FLAGS:
        return _time_text(given)
    separator = "-" if name in ("prompt_tokens", "output_tokens") and isinstance(given, tuple) else ","
    return separator.join(map(str, _values(name, given)))


def _call(function: str, model: str | None, options: dict[str, Any]) -> str:
    """Spell the call, which the report shows as its command."""
    arguments = [repr(model), *(f"{name}={value!r}" for name, value in options.items() if value is not None)]
    return f"neuronscope.{function}({', '.join(arguments)})"
