"""Explain why the Hugging Face Hub gave no file, from the type and the HTTP status of its error."""

import difflib
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from neuronscope.runtime.frontends.models.reference import MODEL_FORMS
from neuronscope.traces.errors import InputError, describe

# After a typing error, these are suggested along with the models that this machine has already downloaded.
_WELL_KNOWN = (
    "google-bert/bert-base-uncased",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "openai-community/gpt2",
    "google-t5/t5-small",
    "microsoft/resnet-50",
    "google/vit-base-patch16-224",
    "openai/whisper-tiny",
)


def hub_error(name: str, revision: str | None, error: BaseException) -> InputError:
    """Make the error for a model whose files could not be fetched. The libraries wrap the cause in others."""
    causes = list(_causes(error))
    for cause in causes:
        if isinstance(cause, errors.HfHubHTTPError):
            return _refusal(name, revision, cause)
    if any(isinstance(cause, errors.HFValidationError) for cause in causes):
        return _unknown_model(name, "it is not the id of a model on the Hub")
    if any(isinstance(cause, errors.OfflineModeIsEnabled) for cause in causes) or huggingface_hub.is_offline_mode():
        at_revision = f" at revision '{revision}'" if revision else ""
        return InputError(
            f"'{name}' is no folder and has not been downloaded{at_revision}, and the Hub's offline mode is on. "
            f"{_hint(name)}Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE, or name a folder with its config.json."
        )
    if any(isinstance(cause, errors.LocalEntryNotFoundError) for cause in causes):
        return InputError(
            f"'{name}' is no folder, and the Hub cannot be reached ({describe(error.__cause__ or error)}). "
            f"{_hint(name)}Check the network, the proxy and HF_ENDPOINT, or name a folder with its config.json."
        )
    return InputError(
        f"Cannot download '{name}' ({describe(error)}). Check the network, and that "
        f"{huggingface_hub.constants.HF_HUB_CACHE} can be written."
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _refusal(name: str, revision: str | None, error: errors.HfHubHTTPError) -> InputError:
    """Explain an answer of the Hub."""
    status = error.response.status_code
    if isinstance(error, errors.GatedRepoError):
        return InputError(f"The model '{name}' is gated. Accept its terms on huggingface.co, then run `hf auth login`.")
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(
            f"The model '{name}' has no revision '{revision or 'main'}'. Give --revision one of its branches, tags "
            "or commits."
        )
    if isinstance(error, errors.DisabledRepoError):
        return InputError(f"The model '{name}' has been disabled on the Hub. Name a folder with its config.json.")
    if isinstance(error, errors.RepositoryNotFoundError) or status == HTTPStatus.NOT_FOUND:
        # A mirror of the Hub may not say whether it lacks the model or only that revision.
        at_revision = f" at revision '{revision}'" if revision else ""
        return _unknown_model(name, f"the Hub has no such model that you may read{at_revision}")
    if status == HTTPStatus.UNAUTHORIZED:
        return InputError(f"The Hub did not accept your token for '{name}' (HTTP 401). Run `hf auth login`.")
    if status == HTTPStatus.FORBIDDEN:
        return InputError(
            f"Access to '{name}' is forbidden (HTTP 403). {_hint(name)}Check that your token may read it, and that "
            "no proxy blocks it."
        )
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return InputError(
            f"The Hub is limiting your requests (HTTP 429), so '{name}' was not fetched. Try again in a few minutes, "
            "or run `hf auth login` for a higher limit."
        )
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return InputError(f"The Hub failed (HTTP {status}), so '{name}' was not fetched. Try again later.")
    return InputError(f"The Hub refused the request for '{name}' (HTTP {status}). Check the id and HF_ENDPOINT.")


def _unknown_model(name: str, cause: str) -> InputError:
    return InputError(
        f"Unknown model '{name}': there is no such folder, and {cause}. {_hint(name)}MODEL is {MODEL_FORMS}."
    )


def _hint(name: str) -> str:
    """Offer the well-known, downloaded and neighbouring models whose names are closest to this one."""
    known = set(_WELL_KNOWN)
    for snapshots in Path(huggingface_hub.constants.HF_HUB_CACHE).glob("models--*/snapshots"):
        known.add(snapshots.parent.name.removeprefix("models--").replace("--", "/"))
    for config in Path(name).parent.glob("*/config.json"):
        known.add(str(config.parent))
    if name in known:
        return ""
    nearest = difflib.get_close_matches(name, sorted(known), n=3, cutoff=0.6)
    return f"Did you mean {' or '.join(nearest)}? " if nearest else ""
