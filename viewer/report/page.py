"""Fill the report's templates."""

from functools import cache
from itertools import accumulate
from typing import Any

import jinja2
from markupsafe import Markup

from neuronscope.profiler.analysis.condensed import MAX_LISTED_ROWS
from neuronscope.profiler.analysis.diff import Diff
from neuronscope.profiler.analysis.tables import Analysis, records_of
from neuronscope.traces import units
from neuronscope.viewer.report.chart_data import chart_data
from neuronscope.viewer.wording import debugging as debug_wording
from neuronscope.viewer.wording import diff as diff_wording
from neuronscope.viewer.wording import generation as generation_wording
from neuronscope.viewer.wording import labels
from neuronscope.viewer.wording import summary as wording

MAX_DETAILED_PROGRAMS = 6
"""A long generation loop has a program for each length. Those with the most time get charts."""
MAX_LISTED_PROGRAMS = 200

_LOADER = jinja2.PackageLoader("neuronscope.viewer.report", "assets")


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=_LOADER, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    formats: dict[str, Any] = {
        name.removeprefix("format_"): item for name, item in vars(units).items() if name.startswith("format_")
    }
    environment.filters |= formats | {"plural": units.plural}
    environment.globals |= {
        "labels": labels,
        "wording": wording,
        "generation_wording": generation_wording,
        "diff_wording": diff_wording,
        "debug_wording": debug_wording,
        "records_of": records_of,
        "plotly": _plotly,
        "asset": lambda name: Markup(_LOADER.get_source(environment, name)[0]),
    }
    return environment


def _plotly() -> Markup:
    from plotly.offline import get_plotlyjs

    return Markup(get_plotlyjs())


def render_page(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


def render_report(analysis: Analysis) -> str:
    programs = analysis.by_time
    rows = accumulate(min(len(program.ops), MAX_LISTED_ROWS) for program in programs[:MAX_DETAILED_PROGRAMS])
    detailed = programs[: sum(count <= 2 * MAX_LISTED_ROWS for count in rows)]
    return render_page(
        "report.html",
        manifest=analysis.trace.manifest,
        main=analysis.main,
        programs=programs[:MAX_LISTED_PROGRAMS],
        unlisted=programs[MAX_LISTED_PROGRAMS:],
        is_condensed=any(len(program.ops) > MAX_LISTED_ROWS for program in detailed),
        detailed=detailed,
        unmodelled=analysis.unmodelled_ops,
        charts=[chart_data(program) for program in detailed],
    )


def render_diff(diff: Diff, names: tuple[str, str]) -> str:
    return render_page("diff.html", diff=diff, names=names, rows=records_of(diff.ops))
