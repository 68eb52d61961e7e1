"""A causal model as a set of compiled programs, one for each number of tokens and length of cache."""

from typing import Any

from msgspec.structs import replace

from neuronscope.profiler.live.publisher import publisher
from neuronscope.profiler.recording.compiled_model import CompiledPath
from neuronscope.profiler.recording.session import Session
from neuronscope.runtime.frontends.models.made_up_inputs import position_limit
from neuronscope.runtime.frontends.models.stepping import Stepper
from neuronscope.runtime.frontends.pytorch import trees
from neuronscope.runtime.frontends.pytorch.call import capture
from neuronscope.runtime.ops.work import ceil_div
from neuronscope.traces.errors import GuardError, InputError
from neuronscope.traces.settings.options import Options
from neuronscope.traces.settings.workload import Workload

LEAST_BUCKET = 128


def bucket_for(length: int, longest: int) -> int:
    """Powers of two from 128, as in AWS's libraries, up to the longest that this request needs, in whole tiles."""
    whole_tiles = ceil_div(max(length, longest), LEAST_BUCKET) * LEAST_BUCKET
    return min(max(LEAST_BUCKET, 1 << (length - 1).bit_length()), whole_tiles)


class Decoder:
    def __init__(self, name: str, model: Any, batch: int, options: Options, longest: int, session: Session) -> None:
        self.name, self.stepper, self._options = name, Stepper(model, batch), options
        self._longest, self._session = longest, session
        self.paths: dict[tuple[int, int, bool], CompiledPath] = {}
        self.length = self.passes = self.prefill_ns = self.decode_ns = self._context = 0
        """`length` counts the cache's positions that are settled. Later ones are written over."""

    def prefill(self, prompt: list[int]) -> int:
        limit = position_limit(self.stepper.config) or self._longest + LEAST_BUCKET
        width = min(bucket_for(len(prompt), self._longest), limit) if self.stepper.can_go_back else len(prompt)
        padded = prompt + prompt[-1:] * (width - len(prompt))
        (token,), self.prefill_ns = self._run(padded, width, last=len(prompt) - 1)
        self.length = len(prompt)
        return token

    def look(self, tokens: list[int], parents: list[int] | None = None) -> list[int]:
        """The model's choice after each token. The caller moves `length` past those that it keeps."""
        context = max(self._context, bucket_for(self.length + len(tokens), self._longest))
        chosen, latency_ns = self._run(tokens, context, parents=parents)
        self.decode_ns += latency_ns
        return chosen

    def for_timing(self, width: int, position: int) -> CompiledPath:
        """The program that would take `width` tokens at this position."""
        context = bucket_for(position + width, self._longest)
        if (width, context, False) not in self.paths:
            inputs = self.stepper.inputs([0] * width, context, position)
            self.paths[width, context, False] = self._compile(inputs, context, shape_only=True)
        return self.paths[width, context, False]

    def _run(self, tokens: list[int], context: int, **more: Any) -> tuple[list[int], int]:
        stepper, live, key = self.stepper, publisher(), (len(tokens), context, "last" in more)
        chosen = [0] * (1 if "last" in more else len(tokens))
        with live.ledger:
            if key not in self.paths or not stepper.is_shape_only:
                inputs = stepper.inputs(tokens, context, self.length, **more)
                if key not in self.paths:
                    self.paths[key] = self._compile(inputs, context, shape_only=stepper.is_shape_only)
                if not stepper.is_shape_only:
                    chosen, stepper.cache = self._compute(self.paths[key], inputs), inputs["cache"]
            live.note(path := self.paths[key], self, "completed")
        self._context, self.passes = context, self.passes + 1
        self._session.record(path, lambda: path)
        return chosen, path.record.latency_ns

    def _compute(self, path: CompiledPath, inputs: dict[str, Any]) -> list[int]:
        try:
            return path.run(trees.flatten(inputs, {})[0])[0][0].tolist()
        except GuardError as error:
            raise InputError(f"{self.name} cannot decode with fixed programs. {error} Use --shape-only.") from error

    def _compile(self, inputs: dict[str, Any], context: int, *, shape_only: bool) -> CompiledPath:
        captured = capture(self.stepper.step, (), inputs, shape_only=shape_only)
        (batch, width), is_prefill = inputs["input_ids"].shape, "last" in inputs
        workload = Workload(
            "prefill" if is_prefill else "decode", batch, width if is_prefill or width > 1 else None, context
        )
        job = (
            f"prefill of {width}"
            if is_prefill
            else f"{f'check of {width}' if width > 1 else 'decode'}, cache of {context}"
        )
        graph = replace(captured.graph, name=f"{self.name}: {job}", workload=workload)
        return CompiledPath(replace(captured, graph=graph, example=[]), self._options, by_rows=not is_prefill)
