"""Profile plain PyTorch code as it runs."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import msgspec
import torch
from msgspec.structs import replace

from neuronscope.profiler.advice.trials import Advised
from neuronscope.profiler.live.outcomes import outcome_of
from neuronscope.profiler.live.publisher import publisher
from neuronscope.profiler.recording.loops import LoopFollower
from neuronscope.profiler.recording.session import Session, active_sessions
from neuronscope.profiler.running.estimate import check_compiles, estimate
from neuronscope.runtime.compiler.sampling import has_logits
from neuronscope.runtime.frontends.pytorch.steps import Forward
from neuronscope.runtime.frontends.pytorch.token_passes import TokenPass
from neuronscope.runtime.frontends.pytorch.watch import Watcher
from neuronscope.runtime.ir.graph import Graph
from neuronscope.runtime.ops import work_of
from neuronscope.runtime.options import check_device
from neuronscope.traces.errors import InputError
from neuronscope.traces.notes import Note
from neuronscope.traces.settings.options import MAX_GRAD_ACCUM, Options

_NO_LOGITS = Note("--sampling device does not change a module that has no output named logits.")


def _identity(graph: Graph) -> bytes:
    """Return a key that is equal for calls that do the same work, even if a scalar or a slice's position differs."""
    checkpoints: dict[int | None, int] = {None: 0}  # Each pass has checkpoints with new numbers.
    nodes = [
        (
            node.op,
            node.module,
            work_of(node),
            [(view.buffer, view.shape, view.dtype) for view in node.operands],
            node.frozen,
            checkpoints.setdefault(node.checkpoint, len(checkpoints)),
        )
        for node in graph.nodes
    ]
    trainable = [buffer.is_trainable for buffer in graph.buffers]
    return msgspec.msgpack.encode((graph.name, graph.workload, nodes, trainable))


class _Step(NamedTuple):
    """A training step that has been recorded."""

    forward_key: bytes
    passes: int
    optimizers: dict[object, str]
    """This names the optimizer of each weight's storage."""
    is_clipped: bool
    position: int


class _Listener:
    """Turns what a `Watcher` sees into executions: forward calls, and the training steps that they become."""

    def __init__(self, session: Session, options: Options) -> None:
        self._session = session
        self._options = options
        self._forward_options = options.without_training
        self._trained: set[bytes] = set()
        """These forward passes have turned out to be part of a step, and so are not shown live on their own."""
        self._pending_passes: Counter[bytes] = Counter()
        """This counts the backward passes of each forward graph since the last update."""
        self._forwards: dict[bytes, Forward] = {}
        self._last_step: _Step | None = None
        self._loops = LoopFollower(session)

    def on_graph(
        self,
        graph: Graph,
        outputs: list[torch.Tensor],
        weight_bytes: dict[Hashable, int],
        token_pass: TokenPass | None = None,
    ) -> Callable[[], None]:
        """Record a forward call, and return a function that takes it back if it proves to be part of a step."""
        key = _identity(graph)
        options = self._forward_options
        if options.sampling == "device" and not has_logits(graph):  # This may be the encoder of a model that has them.
            graph, options = graph.noting(_NO_LOGITS), replace(options, sampling=None)
        is_known_step = key in self._trained and any(tensor.requires_grad for tensor in outputs)
        outcome = None if is_known_step else outcome_of(outputs)
        as_pass = replace(graph, workload=token_pass.workload) if token_pass else graph
        if token_pass and (token_pass.is_step or token_pass.has_cache):
            position = self._record((key, as_pass.workload), as_pass, options, outcome)
        else:
            position = self._record(key, graph, options, outcome)
        self._session.note_weights(position, weight_bytes)

        def mark_prefill() -> None:
            self._session.rerecord(position, (key, as_pass.workload), lambda: _emulate(as_pass, options))
            self._session.note_weights(position, weight_bytes)

        def retract() -> None:
            self._trained.add(key)
            self._session.retract(position)

        self._loops.follow(position, token_pass, mark_prefill)
        return retract

    def on_backward(self, forward: Forward) -> None:
        key = _identity(forward.graph)
        if key not in self._forwards:
            check_compiles(forward.graph, self._options)
        self._forwards[key] = forward
        self._pending_passes[key] += 1
        self._last_step = None

    def on_update(self, optimizer: str, storages: set[object], *, is_clipped: bool = False) -> None:
        """Record the passes since the last update. Those of one graph are one step, which accumulates gradients."""
        optimizers = dict.fromkeys(storages, self._options.optimizer or optimizer)
        if not self._pending_passes:
            self._extend_last_step(optimizers, is_clipped)
        while self._pending_passes:
            key = next(iter(self._pending_passes))
            passes = min(self._pending_passes[key], MAX_GRAD_ACCUM) if optimizers else 1
            self._pending_passes -= Counter({key: passes})
            is_last = not self._pending_passes  # The weights are updated once, in the last step.
            self._record_step(key, passes, optimizers if is_last else {}, is_clipped and is_last, "completed")

    def _extend_last_step(self, optimizers: dict[object, str], is_clipped: bool) -> None:
        """Record the last step again, if a further optimizer has now updated other weights of it."""
        last = self._last_step
        if last is not None and any(storage not in last.optimizers for storage in optimizers):
            self._session.retract(last.position)
            self._record_step(
                last.forward_key, last.passes, optimizers | last.optimizers, is_clipped or last.is_clipped, None
            )

    def _record_step(
        self, key: bytes, passes: int, optimizers: dict[object, str], is_clipped: bool, outcome: str | None
    ) -> None:
        graph, weights = self._forwards[key]
        names = {buffer: optimizers.get(storage, "none") for buffer, storage in weights.items()}
        buffers = tuple(replace(buffer, optimizer=names.get(index)) for index, buffer in enumerate(graph.buffers))
        main_optimizer = next((name for name in names.values() if name != "none"), "none")
        options = replace(self._options, optimizer=main_optimizer, grad_accum=passes * self._options.grad_accum)
        step_key = (key, options, is_clipped, *names.values())
        step = replace(graph, buffers=buffers, clips_gradients=is_clipped)
        self._last_step = _Step(key, passes, optimizers, is_clipped, self._record(step_key, step, options, outcome))

    def _record(self, key: Hashable, graph: Graph, options: Options, outcome: str | None) -> int:
        """Add an execution to the session, and return its position. It is shown live too, unless `outcome` is None."""
        position = self._session.record(key, lambda: _emulate(graph, options))
        if outcome:
            emulated = self._session.program_at(position)
            publisher().note(emulated, (graph.name, emulated.program.parameters), outcome)
        return position


def _emulate(graph: Graph, options: Options) -> Advised:
    return Advised(graph, *estimate(graph, options))


@contextmanager
def recording(session: Session, options: Options) -> Iterator[Watcher]:
    """Record the PyTorch code that runs inside this context into `session`."""
    if options.microbatches > 1:
        raise InputError("Plain code is recorded as it runs, in whole batches. Use microbatches with trace or run.")
    check_device(options)
    listener = _Listener(session, options)
    watcher = Watcher(listener, publisher().ledger)
    session.before_record = watcher.before_compiled_call
    active_sessions.append(session)
    try:
        with watcher.watching():
            yield watcher
    finally:
        active_sessions.remove(session)
        listener.on_update("none", set())  # This records the backward passes that no optimizer followed.
