"""A diffusion pipeline as a whole, in the terminal."""

from rich.console import Group, RenderableType
from rich.table import Column
from rich.text import Text

from neuronscope.profiler.analysis.images import ImageFigures
from neuronscope.viewer.terminal.blocks import bullets, figure_grid, make_table, number_column, plain, section
from neuronscope.viewer.wording import images as image_wording
from neuronscope.viewer.wording.settings import describe_hardware


def render_image(image: ImageFigures) -> Group:
    """Render the figures of an image. They end with a line that introduces the main program's summary."""
    parts: list[RenderableType] = [
        Text.assemble(plain(image.diffusion.model, "bold"), " on ", plain(describe_hardware(image.main.record))),
        plain(image_wording.describe_workload(image), "dim"),
        Text.assemble("\n", plain(image_wording.verdict(image), "bold"), ("  (emulated estimate)", "dim")),
    ]
    target = image_wording.describe_target(image)
    if target:
        parts.append(Text(target, "green" if image.meets_target else "red"))
    name, *numbers = image_wording.PROGRAM_COLUMNS
    table = make_table(Column(name, overflow="fold"), *map(number_column, numbers))
    for row in image_wording.program_rows(image):
        table.add_row(*map(plain, row))
    notes = bullets([plain(note, "yellow" if note.is_warning else "dim") for note in image.notes])
    parts += [Text(), figure_grid(image_wording.figure_rows(image)), section("Programs", table), Text(), notes]
    return Group(*parts, Text(f"\n{image_wording.LEAD_IN}", "dim"))
