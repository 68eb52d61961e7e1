"""`neuron-profile cache`."""

from typing import Annotated

import typer

from neuronscope.profiler.running.cache_folder import FOLDER_VARIABLE, LIMIT_VARIABLE, configured_folder
from neuronscope.traces.errors import InputError
from neuronscope.traces.units import format_bytes
from neuronscope.viewer.terminal.blocks import make_console, plain


def cache(*, clear: Annotated[bool, typer.Option("--clear", help="Remove every cached graph.")] = False) -> None:
    """Show or clear the cache of captured graphs, which makes a second question about a model quick."""
    folder = configured_folder()
    if folder is None:
        raise InputError(f"There is no home folder to keep a cache in. Set {FOLDER_VARIABLE} to a folder.")
    used = format_bytes(sum(entry.size_bytes for entry in folder.entries()))
    if clear:
        folder.clear()
        text = f"Removed {used} of graphs from {folder.path}"
    elif folder.limit_bytes:
        text = f"{folder.path} holds {used} of graphs, and may hold {format_bytes(folder.limit_bytes)}."
    else:
        text = f"{folder.path} holds {used} of graphs. It is not used, because {LIMIT_VARIABLE} is 0."
    make_console().print(plain(text), soft_wrap=True)
