"""Reading a model's configuration, from a folder or from a stand-in for the Hub on this machine."""

import codecs
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub
import pytest

from neuronscope.runtime.frontends.models.loader import capture_source, find_source
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.traces.errors import InputError
from zoo import CONFIGS, write_config, write_model

LAYERS_BY_REVISION = {"main": 2, "deeper": 3}
SIDE_FILES = {}
REFUSALS = {
    "closed": (403, "GatedRepo"),
    "gated-mlp": (404, "RepoNotFound"),
    "forbidden": (403, None),
    "busy": (429, None),
    "down": (500, None),
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        _, _, name, _, revision, filename = self.path.split("/", 5)
        status, code = REFUSALS.get(name, (200, None))
        if status == 200 and revision not in LAYERS_BY_REVISION:
            status, code = 404, "RevisionNotFound"
        elif status == 200 and filename not in ("config.json", *SIDE_FILES):
            status, code = 404, "EntryNotFound"
        layers = LAYERS_BY_REVISION.get(revision, 0)
        config = CONFIGS["llama"][1] | {"model_type": "llama", "num_hidden_layers": layers}
        body = json.dumps(SIDE_FILES.get(filename, config)).encode()
        self.send_response(status)
        headers = {"X-Repo-Commit": str(layers) * 40, "ETag": f'"{layers}{len(filename)}"', "Content-Length": len(body)}
        for header, value in (headers | ({"X-Error-Code": code} if code else {})).items():
            self.send_header(header, str(value))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    constants = huggingface_hub.constants
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(
        huggingface_hub,
        "parse_safetensors_file_metadata",
        huggingface_hub.HfApi(endpoint).parse_safetensors_file_metadata,
    )
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)  # The client retries slowly.
    yield
    server.shutdown()
    server.server_close()


def source_of(model, **request):
    return find_source(Request(model=str(model), **request))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("closed", "is gated. Accept its terms"),
        ("gated-mlp", "Unknown model 'org/gated-mlp'"),
        ("forbidden", r"forbidden \(HTTP 403\)"),
        ("busy", r"limiting your requests \(HTTP 429\)"),
        ("down", r"The Hub failed \(HTTP 500\)"),
    ],
)
def test_the_hubs_refusals_are_told_apart(hub, name, message):
    with pytest.raises(InputError, match=message):
        source_of(f"org/{name}")


def test_the_cache_of_graphs_follows_the_hubs_commits(hub, cli, monkeypatch):
    def layers():
        ops = cli("run", "org/tiny", "--shape-only", "--no-advice", "--json").json()["ops"]
        return len({op["module"] for op in ops if op["module"].endswith("q_proj")})

    assert layers() == 2
    monkeypatch.setitem(LAYERS_BY_REVISION, "main", 3)
    assert layers() == 3
    monkeypatch.setattr("neuronscope.runtime.frontends.models.loader.find_source", None)
    assert layers() == 3


def test_a_graph_made_without_an_answer_from_the_hub_holds_only_until_there_is_one(hub, cli, monkeypatch):
    def weight_bytes():
        document = cli("run", "org/late", "--dtype", "bf16", "--shape-only", "--no-advice", "--json").json()
        return document["summary"]["weight_bytes"]

    monkeypatch.setitem(SIDE_FILES, "quantize_config.json", {"bits": 4, "group_size": 16})
    huggingface_hub.hf_hub_download("org/late", "config.json")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    offline_bytes = weight_bytes()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)

    assert weight_bytes() < offline_bytes


def test_a_revision_is_fetched_and_then_opens_offline(hub, monkeypatch):
    assert source_of("org/tiny", revision="deeper").text_config.num_hidden_layers == 3
    with pytest.raises(InputError, match="has no revision 'v9'"):
        source_of("org/tiny", revision="v9")
    with pytest.raises(InputError, match="--revision is for a model on the Hub"):
        source_of(write_config(Path("own"), "llama"), revision="deeper")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    assert source_of("org/tiny", revision="deeper").text_config.num_hidden_layers == 3
    with pytest.raises(InputError, match="offline mode is on"):
        source_of("org/tiny")


def test_a_class_of_transformers_stands_in_for_remote_code():
    auto_map = {"AutoConfig": "absent.Config", "AutoModelForCausalLM": "absent.LlamaForCausalLM"}
    folder = write_config(Path("own"), "llama", model_type="own", auto_map=auto_map)

    graph = capture_source(source_of(folder, phase="decode"), shape_only=True).graph

    assert "LlamaForCausalLM of transformers stands in" in graph.notes[0].text


def test_a_model_type_that_is_too_new_says_so():
    folder = write_config(Path("new"), "llama", model_type="llama99", architectures=["Llama99ForCausalLM"])

    with pytest.raises(InputError, match=r"'llama99', which is newer than the installed.*pip install --upgrade"):
        source_of(folder)


def test_a_byte_order_mark_is_passed_over():
    config = write_model(Path("marked"), "llama") / "config.json"
    config.write_bytes(codecs.BOM_UTF8 + config.read_bytes())
    (config.parent / "generation_config.json").unlink()

    assert source_of(config).model(shape_only=False).config.hidden_size == 32


@pytest.mark.parametrize("command", ["run", "generate", "sweep"])
def test_a_huge_batch_is_refused_before_its_ids_are_made(cli, command):
    folder = write_config(Path("tiny"), "llama")

    message = cli(command, folder, "--batch", 10**8, "--seq", 2048, "--shape-only", status=3).err

    assert "at batch 100,000,000" in message  # Its ids alone would take 1.6 TB.


@pytest.mark.parametrize(
    ("entries", "shape"),
    [
        ({"model_type": "canine"}, (1, 12)),  # It has no vocabulary.
        ({"model_type": "parakeet_ctc", "architectures": ["ParakeetForCTC"]}, (1, 12, 80)),
    ],
)
def test_inputs_are_made_up_from_unusual_configurations(tmp_path, entries, shape):
    one_layer = {"num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(entries | one_layer | {"encoder_config": one_layer}))
    inputs = source_of(str(tmp_path), seq=12).build(shape_only=True).kwargs

    assert next(iter(inputs.values())).shape == shape
