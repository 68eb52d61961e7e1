"""What `inspect` tells its launcher. The launcher imports PyTorch, so this record has a module of its own."""

from typing import NamedTuple

from neuronscope.traces.settings.options import Options


class LaunchSettings(NamedTuple):
    options: Options
    given: tuple[str, ...]
    """The user named these of the options."""
    advice: bool
    trace_path: str
    """The launcher leaves an empty file here if the script ran no model, and says why in a `.txt` beside it."""
    command: str
    """The trace keeps this as the command line that made it."""
