"""The pages of a run and of a comparison, filled in from the templates in `assets`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from neuronscope.profiler.analysis.comparisons import findings_in_reading_order
from neuronscope.profiler.analysis.condensed import MAX_LISTED_ROWS
from neuronscope.profiler.analysis.debugging import support_caveat
from neuronscope.profiler.analysis.diff import Diff
from neuronscope.profiler.analysis.modules import time_by_type
from neuronscope.profiler.analysis.program import ProgramTables
from neuronscope.profiler.analysis.records import records_of
from neuronscope.profiler.analysis.roofline import roofline_points
from neuronscope.profiler.analysis.tables import Analysis, totals_of
from neuronscope.profiler.analysis.training import is_training
from neuronscope.traces import units
from neuronscope.traces.vocabulary import vocabulary_of
from neuronscope.viewer.report.chart_data import chart_data, drift_chart_data
from neuronscope.viewer.wording import advice, breakdowns, debugging, generation, labels, precision, settings, summary
from neuronscope.viewer.wording import diff as diff_wording
from neuronscope.viewer.wording import images as image_wording
from neuronscope.viewer.wording import job as job_wording
from neuronscope.viewer.wording import recorded as recorded_wording

MAX_DETAILED_PROGRAMS = 6
"""A long generation loop has a program for each length. Only those with the most time get charts."""
MAX_LISTED_PROGRAMS = 200

_LOADER = jinja2.PackageLoader("neuronscope.viewer.report", "assets")
_FILTERS: dict[str, Callable[..., str]] = {
    "bandwidth": units.format_bandwidth,
    "bytes": units.format_bytes,
    "flops": units.format_flops,
    "number": units.format_number,
    "plural": units.plural,
    "seconds": units.format_seconds,
    "share": units.format_share,
    "usd": units.format_usd,
    "value": units.format_value,
}


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=_LOADER, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters |= _FILTERS
    environment.globals |= {
        "labels": labels,
        "vocabulary_of": vocabulary_of,
        "advice_wording": advice,
        "breakdown_wording": breakdowns,
        "debug_wording": debugging,
        "diff_wording": diff_wording,
        "generation_wording": generation,
        "image_wording": image_wording,
        "job_wording": job_wording,
        "precision_wording": precision,
        "recorded_wording": recorded_wording,
        "settings_wording": settings,
        "summary_wording": summary,
        "support_caveat": support_caveat,
        "findings_in_reading_order": findings_in_reading_order,
        "is_training": is_training,
        "time_by_type": time_by_type,
        "drift_chart_data": drift_chart_data,
        "records_of": records_of,
        "asset": _asset,
        "plotly": _plotly,
    }
    return environment


def _asset(name: str) -> Markup:
    """Return a script or a style sheet as it is, to be placed inside the page."""
    source, _, _ = _LOADER.get_source(_environment(), name)
    return Markup(source)


def _plotly() -> Markup:
    from plotly.offline import get_plotlyjs

    return Markup(get_plotlyjs())


def render_page(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


def render_report(analysis: Analysis) -> str:
    programs = analysis.by_time
    detailed = _detailed_programs(programs)
    return render_page(
        "report.html",
        manifest=analysis.trace.manifest,
        main=analysis.main,
        job=analysis.job,
        leads_with_job=analysis.leads_with_job,
        image=analysis.image,
        programs=programs[:MAX_LISTED_PROGRAMS],
        unlisted=totals_of(programs[MAX_LISTED_PROGRAMS:]),
        is_condensed=any(len(program.ops) > MAX_LISTED_ROWS for program in detailed),
        detailed=detailed,
        sections=_sections(detailed),
        unmodelled=analysis.unmodelled_ops,
        charts=[chart_data(program) for program in detailed],
    )


def _sections(programs: list[ProgramTables]) -> list[str]:
    """Name the page's sections. A measurement gets only those that its file has something to fill with."""
    has_content = {
        "summary": True,
        "advice": any(program.record.findings for program in programs),
        "roofline": any(len(roofline_points(program)) for program in programs),
        "modules": any(program.has_operators for program in programs),
        "timeline": any(len(program.intervals) for program in programs),
        "memory": any(len(program.buffers) for program in programs),
        "operators": True,
        "about": True,
    }
    is_measured = any(program.record.measured for program in programs)
    return [name for name, is_filled in has_content.items() if is_filled or not is_measured]


def _detailed_programs(programs: list[ProgramTables]) -> list[ProgramTables]:
    """Choose the first few programs, for as long as they list no more rows than two full listings would."""
    detailed = []
    listed_rows = 0
    for program in programs[:MAX_DETAILED_PROGRAMS]:
        listed_rows += min(len(program.ops), MAX_LISTED_ROWS)
        if listed_rows > 2 * MAX_LISTED_ROWS:
            break
        detailed.append(program)
    return detailed


def render_diff(diff: Diff, names: tuple[str, str]) -> str:
    before_name, after_name = names
    return render_page(
        "diff.html", diff=diff, before_name=before_name, after_name=after_name, rows=records_of(diff.ops)
    )
