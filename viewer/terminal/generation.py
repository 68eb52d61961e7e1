"""A generation in the terminal."""

from rich.console import Group, RenderableType
from rich.table import Column
from rich.text import Text

from neuronscope.traces.schema import Generation, Hardware
from neuronscope.viewer.terminal.blocks import bullets, figure_grid, make_table, number_column, plain, section
from neuronscope.viewer.wording import generation as generation_wording


def render_generation(generation: Generation, hardware: Hardware) -> Group:
    title = plain(generation_wording.describe_method(generation), "bold") + plain(f" on {hardware.instance}")
    parts: list[RenderableType] = [title]
    if generation.text is not None:
        parts.append(Text())
        parts += [plain(f"  {line}", "cyan") for line in generation.text.split("\n")]
    verdict = generation_wording.verdict(generation)
    parts.append(Text.assemble("\n", (verdict, "bold"), ("  (emulated estimate)\n", "dim")))
    parts.append(figure_grid(generation_wording.figure_rows(generation, hardware)))
    if generation.by_guesses:
        parts.append(_guesses_section(generation))
    if generation.notes:
        parts.append(Text())
        parts.append(bullets([plain(note, "dim") for note in generation.notes]))
    return Group(*parts)


def _guesses_section(generation: Generation) -> Group:
    columns = [number_column(header) for header in generation_wording.GUESS_COLUMNS]
    table = make_table(*columns, Column())
    for row in generation_wording.guess_rows(generation):
        if row.is_chosen:
            table.add_row(*row.cells, "← this run", style="bold")
        else:
            table.add_row(*row.cells, "")
    conclusion = Text(generation_wording.conclude_guesses(generation))
    return section("Checking several tokens at once", table, conclusion, Text(generation_wording.GUESS_LEGEND, "dim"))
