"""Fetch one file of a model from the Hugging Face Hub."""

from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from neuronscope.runtime.frontends.models.hub_errors import hub_error
from neuronscope.runtime.frontends.models.unanswered import UNANSWERED, HubQuestion


def find_hub_file(location: str, filename: str, revision: str | None) -> Path | None:
    """Return a file of a repository, downloaded if need be, or None if it has no such file."""
    try:
        if filename != "config.json" and _is_known_to_be_absent(location, filename, revision):
            return None
        return Path(huggingface_hub.hf_hub_download(location, filename, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:
        if _is_absent_from_known_model(location, revision, error):
            UNANSWERED.add(HubQuestion(location, filename, revision))
            return None
        raise hub_error(location, revision, error) from error


def _is_known_to_be_absent(location: str, filename: str, revision: str | None) -> bool:
    """The cache remembers what a commit lacks. Fetching config.json, which comes first, has found the latest commit."""
    cached = huggingface_hub.try_to_load_from_cache(location, filename, revision=revision)
    return cached is not None and not isinstance(cached, str)


def _is_absent_from_known_model(location: str, revision: str | None, error: Exception) -> bool:
    """Where the Hub gives no clear answer, a model that was downloaded before is taken as it is on this machine."""
    if not isinstance(error, errors.LocalEntryNotFoundError):
        return False
    return isinstance(huggingface_hub.try_to_load_from_cache(location, "config.json", revision=revision), str)
