"""A generating model as a set of compiled programs, one for each number of tokens and length of cache."""

from typing import Any

from msgspec.structs import replace

from neuronscope.profiler.live.publisher import publisher
from neuronscope.profiler.recording.compiled_model import CompiledPath
from neuronscope.profiler.recording.session import Session
from neuronscope.profiler.running.step_capture import capture_step
from neuronscope.profiler.running.step_costs import StepCosts
from neuronscope.profiler.running.step_shapes import LEAST_BUCKET, StepShape, bucket_for
from neuronscope.runtime.compiler.program import Program
from neuronscope.runtime.frontends.models.made_up_inputs import position_limit
from neuronscope.runtime.frontends.models.stepping import Stepper
from neuronscope.runtime.frontends.pytorch import trees
from neuronscope.runtime.ir.graph import Graph
from neuronscope.traces.errors import GuardError, InputError
from neuronscope.traces.schema import Trace
from neuronscope.traces.settings.options import Options


class Decoder:
    """A model with its cache, which compiles a program for each new shape and adds up the emulated time."""

    def __init__(
        self, name: str, stepper: Stepper, options: Options, session: Session, *, longest: int, spare_slots: int
    ) -> None:
        """The sequence grows to `longest` tokens. A sliding window keeps `spare_slots` more positions, for guesses."""
        self.name = name
        self.stepper = stepper
        self.paths: dict[StepShape, CompiledPath] = {}
        self.settled_length = 0
        """This many positions of the cache are settled. Later ones hold guesses, and are written over."""
        self.passes = 0
        self.prefill_ns = 0
        self.decode_ns = 0
        self._options = replace(options, sampling=options.sampling or "device")
        self._spare_slots = spare_slots
        self._longest = longest
        self._session = session
        self._context = 0
        self._costs = StepCosts(self._graph_of)

    def clamp_token(self, token: int) -> int:
        """Bring a token into this model's vocabulary, which may be padded to a smaller size than another model's."""
        vocab_size: int = self.stepper.config.vocab_size
        return min(token, vocab_size - 1)

    def prefill(self, prompt: list[int]) -> int:
        """Read the prompt into the cache, and return the first new token."""
        if self.stepper.can_go_back and not self.stepper.has_encoder:
            limit = position_limit(self.stepper.config) or self._longest + LEAST_BUCKET
            width = min(bucket_for(len(prompt), self._longest), limit)
        else:
            # A recurrent state would take in the padding too. After an encoder, there is only the start token.
            width = len(prompt)
        padding = prompt[-1:] * (width - len(prompt))
        if self.stepper.has_encoder:
            encoded_length = self.stepper.cache.encoded_shape[0]
            shape = StepShape("prefill", self.stepper.batch, encoded_length, bucket_for(width, self._longest))
        else:
            shape = StepShape("prefill", self.stepper.batch, width, context=width)
        (token,) = self._run_pass(shape, prompt + padding, last=len(prompt) - 1)
        self.prefill_ns = self._costs.cost(self._options, shape).time_ns
        self.settled_length = len(prompt)
        return token

    def predict(self, tokens: list[int], parents: list[int] | None = None) -> list[int]:
        """Run one pass, and return the model's choice after each token.

        With `parents`, the tokens form a tree. The caller moves `settled_length` past the tokens that it keeps.
        """
        context = max(self._context, bucket_for(self.settled_length + len(tokens), self._longest))
        shape = StepShape("decode", self.stepper.batch, len(tokens), context)
        chosen = self._run_pass(shape, tokens, parents=parents)
        self.decode_ns += self._costs.cost(self._options, shape).time_ns
        return chosen

    def pass_ns(self, width: int, position: int) -> int:
        """Return the time of a pass that would take `width` tokens at this position, without running it."""
        return self._costs.cost(self._options, self._shape_at(width, position)).time_ns

    def pass_program(self, width: int, position: int) -> tuple[Program, Trace]:
        return self._costs.program(self._options, self._shape_at(width, position))

    def _shape_at(self, width: int, position: int) -> StepShape:
        return StepShape("decode", self.stepper.batch, width, bucket_for(position + width, self._longest))

    def _graph_of(self, shape: StepShape) -> Graph:
        if shape in self.paths:
            return self.paths[shape].graph
        # Every position of a bucket has the same graph, but the last ones may be past the model's limit.
        position = max(shape.context // 2 - shape.width, 1)
        inputs = self.stepper.inputs([0] * shape.width, shape.context, position, spare_slots=shape.width - 1)
        return capture_step(self.name, self.stepper, shape, inputs, shape_only=True).graph

    def _run_pass(
        self, shape: StepShape, tokens: list[int], *, last: int | None = None, parents: list[int] | None = None
    ) -> list[int]:
        """Publish and record one pass, and return the tokens that it chose. A shape-only model chooses token 0."""
        stepper = self.stepper
        live = publisher()
        chosen = [0] if shape.phase == "prefill" else [0] * shape.width
        with live.ledger:
            needs_compiling = shape not in self.paths
            if needs_compiling or not stepper.is_shape_only:
                inputs = stepper.inputs(
                    tokens,
                    shape.context,
                    self.settled_length,
                    spare_slots=self._spare_slots,
                    last=last,
                    parents=parents,
                )
                if needs_compiling:
                    self._compile(shape, inputs)
                if not stepper.is_shape_only:
                    chosen = self._execute(self.paths[shape], inputs)
                    stepper.cache = inputs["cache"]
            path = self.paths[shape]
            live.note(path, self, "completed")
        self._context = shape.context
        self.passes += 1
        self._session.record(path, lambda: path, module=self.name)
        return chosen

    def _execute(self, path: CompiledPath, inputs: dict[str, Any]) -> list[int]:
        """Compute the pass, and return the tokens of the first sample. All samples are the same."""
        try:
            flat_inputs = trees.flatten(inputs, {})[0]
            (result,) = path.run(flat_inputs)
        except GuardError as error:
            raise InputError(f"{self.name} cannot decode with fixed programs. {error} Use --shape-only.") from error
        tokens_by_sample = result if path.chooses_tokens else result.argmax(-1)
        return tokens_by_sample[0].tolist()

    def _compile(self, shape: StepShape, inputs: dict[str, Any]) -> None:
        captured = capture_step(self.name, self.stepper, shape, inputs, shape_only=self.stepper.is_shape_only)
        path = self.paths[shape] = CompiledPath(captured, self._options, by_rows=shape.phase == "decode")
        self._costs.add(self._options, shape, path.program, path.trace)
