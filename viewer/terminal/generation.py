"""A generation in the terminal."""

from rich.console import Group, RenderableType
from rich.table import Column
from rich.text import Text

from neuronscope.traces.schema import Generation, Hardware
from neuronscope.viewer.terminal.blocks import bullets, figure_grid, make_table, number_column, plain, section
from neuronscope.viewer.wording.generation import (
    GUESS_COLUMNS,
    GUESS_LEGEND,
    figures,
    guess_rows,
    title,
    verdict,
)


def in_terminal(generation: Generation, hardware: Hardware) -> Group:
    parts: list[RenderableType] = [Text(title(generation), "bold") + plain(f" on {hardware.instance}")]
    if generation.text is not None:
        parts += [Text(), *(plain(f"  {line}", "cyan") for line in generation.text.split("\n"))]
    parts += [
        Text.assemble("\n", (verdict(generation), "bold"), ("  (emulated estimate)\n", "dim")),
        figure_grid(figures(generation, hardware)),
    ]
    if generation.by_guesses:
        table = make_table(*map(number_column, GUESS_COLUMNS), Column())
        for is_chosen, cells in guess_rows(generation):
            table.add_row(*cells, "← this run" * is_chosen, style="bold" * is_chosen)
        parts.append(section("Checking several tokens at once", table, Text(GUESS_LEGEND, "dim")))
    if generation.notes:
        parts += [Text(), bullets([plain(note, "dim") for note in generation.notes])]
    return Group(*parts, Text("\nThe program with the most time:", "dim"))
