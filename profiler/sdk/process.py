"""The process that `inspect` runs a script in, as AWS's runtime would see it."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from msgspec.structs import replace

from neuronscope.profiler.sdk.copies import Copies
from neuronscope.runtime.options import check_device, parse_options
from neuronscope.traces.errors import InputError
from neuronscope.traces.notes import Note
from neuronscope.traces.settings.declaration import as_flags, flag_of
from neuronscope.traces.settings.options import Options

_HOST_NOTE = Note(
    "The script uses AWS's SDK, so only its compiled programs are on the device. Any other module ran on the host, "
    "and is not timed. Any time that the script measured itself is this computer's, and not the device's."
)


@dataclass(kw_only=True)
class Process:
    """What `inspect` was told, and what the script has done with the SDK so far."""

    options: Options
    given: tuple[str, ...]
    """The user named these options on the command line, so they win over the script's."""
    say: Callable[[str], None]
    stop_recording_plain_code: Callable[[], None] = lambda: None
    uses_sdk: bool = False
    turns: Iterator[int] = field(default_factory=count)
    """Programs that the script does not place take the cores in this order."""
    copies: dict[Hashable, Copies] = field(default_factory=dict)
    """These are the programs that have been called, by their compilation and options."""
    _said: set[str] = field(default_factory=set)

    def start_using_sdk(self) -> None:
        """From now on, plain PyTorch code is the host's work, as it would be on a Neuron instance."""
        if not self.uses_sdk:
            self.uses_sdk = True
            self.stop_recording_plain_code()

    def say_once(self, note: Note) -> None:
        if str(note) not in self._said:
            self._said.add(str(note))
            self.say(str(note))

    def options_over(self, base: Options, asked: Mapping[str, Any]) -> tuple[Options, list[Note]]:
        """Apply what the script asked for, and then the command line. Note where the two disagree."""
        if self.options.sampling == "device":
            raise InputError("--sampling device would change what the script's programs return. Leave it out.")
        of_script = parse_options(asked, base)
        given = {name: getattr(self.options, name) for name in self.given}
        if "instance" in given:
            given["device_text"] = self.options.device_text
            if "lnc" not in given and of_script.lnc == 2:  # This is the default wherever it is possible.
                of_script = replace(of_script, lnc=None)
        options = parse_options(given, of_script)
        notes = []
        for name in asked:
            own = getattr(of_script, name)
            if name in given and given[name] != own:
                notes.append(Note(f"{as_flags({name: given[name]})} replaces the script's {flag_of(name)} {own}."))
        check_device(options)
        return options, [*notes, _HOST_NOTE] if self.uses_sdk else notes


_processes: list[Process] = []


@contextmanager
def as_current(process: Process) -> Iterator[None]:
    _processes.append(process)
    try:
        yield
    finally:
        _processes.remove(process)


def current_process() -> Process | None:
    return _processes[-1] if _processes else None


def sdk_process() -> Process:
    """Return the process, for a call that the script has made to the SDK."""
    process = current_process()
    if process is None:
        raise InputError("AWS's SDK is emulated only while a script runs under `neuron-profile inspect`.")
    process.start_using_sdk()
    return process
