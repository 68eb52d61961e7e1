"""Fill the report's template."""

import jinja2

from neuronscope.profiler.analysis.tables import Analysis
from neuronscope.traces import units
from neuronscope.viewer import wording


def render_report(analysis: Analysis) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("neuronscope.viewer.report", "assets"), autoescape=True
    )
    template = environment.get_template("report.html")
    return template.render(analysis=analysis, program=analysis.main, units=units, wording=wording)
