"""Remember what was learnt by building a model, so that the next command need not import PyTorch for it."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec

from neuronscope.profiler.running.cache_folder import folder_in_use
from neuronscope.runtime.frontends.models.fingerprint import code_digest, fingerprint_of
from neuronscope.runtime.frontends.models.model_files import find_model_file
from neuronscope.runtime.frontends.models.request import Request
from neuronscope.runtime.frontends.models.unanswered import UNANSWERED, HubQuestion
from neuronscope.traces.notes import decode_note, encode_note

T = TypeVar("T")


class _Stored(msgspec.Struct, Generic[T]):
    answer: T
    unanswered: list[HubQuestion]


class ModelCache:
    """The cached answers about one model, or about several together.

    Make it before the models are read: it takes their fingerprints then, and stores nothing once those have changed.
    """

    def __init__(self, *requests: Request) -> None:
        self._requests = requests
        self._folder = folder_in_use()
        fingerprints = [fingerprint_of(request) for request in requests] if self._folder else []
        self._fingerprints = [fingerprint for fingerprint in fingerprints if fingerprint]
        if None in fingerprints:
            self._folder = None

    def answer(self, question: object, kind: Any, work_out: Callable[[], T]) -> T:
        """Return the stored answer, which is of the type `kind`, or else work it out and store it.

        The `repr` of `question` must hold all that decides the answer, apart from the models' files and the code.
        """
        if self._folder is None:
            return work_out()
        digests = [fingerprint.digest for fingerprint in self._fingerprints]
        key = ascii((code_digest(), digests, question)).encode()
        content = self._folder.read(key)
        if content is not None:
            found: _Stored[T] = _decode(content, kind)
            if not any(find_model_file(item.location, item.filename, item.revision) for item in found.unanswered):
                return found.answer
        answer = work_out()
        content = self._encoded(answer, kind)
        if content is not None and [fingerprint_of(request) for request in self._requests] == self._fingerprints:
            self._folder.write(key, content)
        return answer

    def _encoded(self, answer: object, kind: Any) -> bytes | None:
        """Encode an answer, or return None if a later command might not get the same from it as from the model."""
        locations = {location for fingerprint in self._fingerprints for location in fingerprint.locations}
        stored = _Stored(answer, [question for question in UNANSWERED if question.location in locations])
        if any(question.is_about_header for question in stored.unanswered):
            return None
        try:
            content = msgspec.msgpack.encode(stored, enc_hook=encode_note)
            return content if _decode(content, kind) == stored else None
        except (msgspec.MsgspecError, OverflowError, TypeError, UnicodeError, NotImplementedError):
            return None


def _decode(content: bytes, kind: Any) -> Any:
    return msgspec.msgpack.decode(content, type=_Stored[kind], dec_hook=decode_note)
