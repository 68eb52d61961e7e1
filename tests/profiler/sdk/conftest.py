from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from neuronscope.profiler.recording.eager_code import recording
from neuronscope.profiler.recording.session import Session
from neuronscope.profiler.sdk.offer import offering_sdk
from neuronscope.profiler.sdk.process import Process
from neuronscope.runtime.options import parse_options


@pytest.fixture
def inspecting():
    """Give a function that makes the rest of the test a script under `inspect` with these options."""
    with ExitStack() as stack:

        def start(**given):
            stack.close()
            said = []
            session = Session(advice=False)
            process = Process(options=parse_options(given), given=tuple(given), say=said.append)
            process.stop_recording_plain_code = stack.enter_context(recording(session, process.options)).stop
            stack.enter_context(offering_sdk(process))

            def executions():
                trace = session.trace()
                return [trace.manifest.programs[number] for number in trace.tables["executions"]["program"].to_pylist()]

            return SimpleNamespace(sdk=__import__("torch_neuronx"), said=said, session=session, executions=executions)

        yield start
