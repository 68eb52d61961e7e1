"""Turn a model's `config.json` into a configuration of transformers, and say what had to be assumed."""

import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from neuronscope.runtime.frontends.models.model_files import read_model_json
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.traces.errors import InputError, describe
from neuronscope.traces.notes import Note


class Configuration(NamedTuple):
    config: Any
    """This is the configuration from which transformers builds the model."""
    entries: dict[str, Any]
    """These are the entries of the file, as it was published."""
    notes: tuple[Note, ...]


def needs_remote_code(name: str) -> InputError:
    return InputError(f"{name} is defined by its own Python code. Read that code, then pass --trust-remote-code.")


def read_configuration(location: str, request: Request) -> Configuration:
    """Read the configuration of the model at a folder or an id. Its own code runs only if the request trusts it."""
    entries = read_model_json(location, "config.json", request.revision)
    if entries is None:
        if Path(location).is_dir():
            raise InputError(f"The folder {location} has no config.json. Name the folder that save_pretrained wrote.")
        raise InputError(f"The model '{location}' has no config.json. Name one in the format of transformers.")
    try:
        own_class = (entries.get("auto_map") or {}).get("AutoConfig")
        if own_class and request.trust_remote_code:
            config_class = get_class_from_dynamic_module(own_class, location, revision=request.revision)
            config = config_class.from_dict(dict(entries))
        else:
            config = _built_in_config(location, _with_known_types(entries))
        notes = _notes_on_class(entries, config, request)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot read the config.json of {location} ({describe(error)}). Mend that file.") from error
    config.name_or_path = location
    return Configuration(config, entries, notes)


def _built_in_class(entries: dict[str, Any]) -> Any:
    """Return the class of transformers that `architectures` names, or None if it has none."""
    names = entries.get("architectures")
    found = getattr(transformers, names[0], None) if names and names[0] else None
    return found if getattr(found, "config_class", None) else None


def _has_unknown_type(entries: Any) -> bool:
    model_type = entries.get("model_type") if isinstance(entries, dict) else None
    return bool(model_type) and model_type not in transformers.CONFIG_MAPPING


def _with_known_types(entries: dict[str, Any]) -> dict[str, Any]:
    """Replace each model type that transformers lacks by that of the class that `architectures` names."""
    known = {key: _with_known_types(value) if _has_unknown_type(value) else value for key, value in entries.items()}
    if _has_unknown_type(entries) or not entries.get("model_type"):
        model_class = _built_in_class(entries)
        if model_class is not None:
            known["model_type"] = model_class.config_class.model_type
    return known


def _built_in_config(location: str, entries: dict[str, Any]) -> Any:
    if "AutoConfig" in (entries.get("auto_map") or {}) and entries.get("model_type") not in transformers.CONFIG_MAPPING:
        raise needs_remote_code(location)
    if _has_unknown_type(entries):
        raise _too_new(location, entries["model_type"], entries)
    # AutoConfig has rules of its own for some families, and applies them only to a file.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(entries))
        try:
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except KeyError as error:
            for part in entries.values():
                if _has_unknown_type(part) and error.args == (part["model_type"],):
                    raise _too_new(location, part["model_type"], entries) from error
            raise
        except ValueError as error:
            if "model_type" not in entries:
                raise ValueError("it names no model_type, and no architecture that transformers has") from error
            raise


def _too_new(location: str, model_type: str, entries: dict[str, Any]) -> InputError:
    written_by = entries.get("transformers_version")
    origin = f" Its config.json was written by version {written_by}." if written_by else ""
    return InputError(
        f"{location} has the model type '{model_type}', which is newer than the installed transformers "
        f"{transformers.__version__}, or was never part of it.{origin} Run `pip install --upgrade transformers`."
    )


def _notes_on_class(entries: dict[str, Any], config: Any, request: Request) -> tuple[Note, ...]:
    """Say so where the model is built by other code than its configuration asks for."""
    architecture = (entries.get("architectures") or [None])[0]
    asks_for_own_code = bool(entries.get("auto_map"))
    if not architecture or (asks_for_own_code and request.trust_remote_code):
        return ()
    is_built_in = _built_in_class(entries) is not None
    if asks_for_own_code and is_built_in:
        return (Note(f"The {architecture} of transformers stands in for the model's own code, which was not run."),)
    if asks_for_own_code:
        return (
            Note.warning(
                f"the model's own {architecture} was not run, and the {config.model_type} model of transformers may "
                "differ from it. Read that code, then pass --trust-remote-code."
            ),
        )
    if is_built_in and _has_unknown_type(entries):
        return (
            Note.warning(
                f"transformers {transformers.__version__} has no model type '{entries['model_type']}', so the model "
                f"was built as a plain {architecture}."
            ),
        )
    return ()
