from pathlib import Path

import pytest

from neuronscope.profiler.running.graph_loader import GraphLoader
from neuronscope.runtime.frontends.models.request import Request
from zoo import write_config


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_step_is_captured_alike_after_another_of_its_model(name):
    model = str(write_config(Path(name), name))
    loader = GraphLoader()
    loader.load(Request(model=model, phase="decode", batch=2, context=16), 1)

    for request in (Request(model=model, phase="prefill", batch=3, seq=5), Request(model=model, phase="decode", seq=9)):
        assert loader.load(request, 1) == GraphLoader().load(request, 1)
