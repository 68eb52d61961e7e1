"""The panels of the live view, put together as one plain report."""

from rich.console import Group
from rich.text import Text

from neuronscope.traces.live.reading import Process, Reading
from neuronscope.traces.units import UNKNOWN
from neuronscope.viewer.terminal.blocks import fitted_table, plain
from neuronscope.viewer.top.cores_panel import cores_panel, utilizations, vocabulary_of_reading
from neuronscope.viewer.top.figures_panel import LABEL_WIDTH, figures_panel
from neuronscope.viewer.top.operators_panel import operator_rows

NOTHING_RUNNING = """Nothing is running on the emulated cores. In another terminal, start one of:

  neuron-profile inspect python script.py    any PyTorch script, unchanged
  python script.py                           one that calls neuronscope.trace

Or run neuron-top --demo, or open a saved trace with neuron-top FILE.nstrace."""
_MAX_OPERATORS = 12


def plain_report(reading: Reading, width: int) -> Group:
    """Return one reading as a report for a pipe or a log."""
    title = Text(f"neuron-top: {reading.origin} {vocabulary_of_reading(reading).core}s", "bold")
    if not reading.instances and not reading.problem:
        return Group(title, Text(NOTHING_RUNNING))
    processes = reading.processes
    history = {key: [share] for key, share in utilizations(reading).items()}
    top_rows = operator_rows(processes)[:_MAX_OPERATORS]
    table_rows = [{name: cell.shown for name, cell in row.cells.items()} for row in top_rows]
    return Group(
        title,
        *cores_panel(reading, processes, history, width, as_flops=False),
        Text(),
        *figures_panel(reading, processes),
        *(_process_line(process) for process in processes),
        Text(),
        fitted_table(table_rows, width, shrink="Module"),
    )


def _process_line(process: Process) -> Text:
    models = ", ".join(model.name for model in process.models)
    return plain(f"{'Process':{LABEL_WIDTH}}{process.tag} (pid {process.pid or UNKNOWN}): {models}")
