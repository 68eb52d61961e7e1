"""A whole job in the terminal."""

from rich.console import Group, RenderableType
from rich.table import Column
from rich.text import Text

from neuronscope.profiler.analysis.job import Job
from neuronscope.viewer.terminal.blocks import bullets, figure_grid, make_table, number_column, plain, section
from neuronscope.viewer.wording import job as job_wording
from neuronscope.viewer.wording import labels
from neuronscope.viewer.wording.settings import describe_hardware

TOP_MODULES = 8


def render_job(job: Job, width: int) -> Group:
    """Render a job's headline and figures."""
    verdict = job_wording.verdict(job)
    origin = f"({labels.describe_origin(job.manifest.origin)})"
    gap = "  " if len(f"{verdict}  {origin}") <= width else "\n"
    return Group(
        Text.assemble(plain(job_wording.name_modules(job), "bold"), " on ", plain(describe_hardware(job.main.record))),
        plain(job_wording.describe_calls(job), "dim"),
        Text.assemble("\n", plain(verdict, "bold"), gap, (origin, "dim"), "\n"),
        figure_grid(job_wording.figure_rows(job)),
    )


def render_job_parts(job: Job) -> Group:
    """Render a job's modules and compilations."""
    parts: list[RenderableType] = []
    if len(job.programs) > 1:
        name, *numbers = job_wording.MODULE_COLUMNS
        table = make_table(Column(name, overflow="fold"), *map(number_column, numbers))
        for row in job_wording.module_rows(job, TOP_MODULES):
            table.add_row(*map(plain, row))
        parts.append(section("Modules", table, Text(job_wording.TIME_LEGEND, "dim")))
    compilations = job_wording.describe_compilations(job)
    if compilations:
        body: list[RenderableType] = [Text(compilations)]
        if job.bucketings:
            body.append(bullets([plain(line) for line in job_wording.bucket_lines(job)]))
            body.append(Text(job_wording.BUCKET_LEGEND, "dim"))
        parts.append(section("Compilations", *body))
    return Group(*parts)


def job_lead_in(job: Job) -> Text:
    """Return the line that introduces the main program's summary."""
    return Text(f"\n{job_wording.lead_in(job)}", "dim")
