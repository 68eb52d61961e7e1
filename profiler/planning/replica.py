"""Simulate one replica of a generating model, with continuous batching.

Prefills come first. Between events, such as an arrival or a request's end, decode steps are alike, so a whole run of
them is taken at once. The work therefore grows with the number of requests, and not of tokens.
"""

from math import ceil, floor, inf
from typing import Literal

from neuronscope.profiler.planning.arrivals import Arrivals, Slot
from neuronscope.profiler.planning.decode_batch import DecodeBatch
from neuronscope.profiler.planning.history import Steps
from neuronscope.profiler.planning.load import Load
from neuronscope.profiler.planning.prefix_cache import PrefixCache
from neuronscope.profiler.planning.server import Server
from neuronscope.profiler.planning.step_times import StepTimes

PACKED_TOKENS = 2048
"""Without `chunk_tokens`, a GPU's server packs whole prompts into one step up to about this many tokens."""


class Replica:
    """A replica's state in the course of a simulation.

    With `unpadded` times, it also finds how much of each step is padding. It keeps `kept_steps` runs of steps.
    """

    def __init__(
        self,
        load: Load,
        arrivals: Arrivals,
        server: Server,
        times: StepTimes,
        unpadded: StepTimes | None,
        kept_steps: int,
    ) -> None:
        self._prefix_blocks = load.prefix_blocks if server.has_prefix_cache else None
        self._server = server
        self._times = times
        self._unpadded = unpadded
        self._kept_steps = kept_steps
        self._arrivals = arrivals
        self._prefixes = PrefixCache(load.block_tokens)
        self._now_s = 0.0
        self._reading: list[Slot] = []
        """The prompts of these sequences are being read."""
        self._decoding = DecodeBatch(server.tokens_per_step)
        self._free_tokens = server.cache_tokens or inf
        self._steps: list[Steps] = []

    def run(self) -> list[Steps]:
        while True:
            if self._reading or self._can_start_next():
                self._prefill()
            elif self._decoding.size:
                self._decode()
            elif self._arrivals.next_s < inf:
                self._now_s = self._arrivals.next_s
            else:
                return self._steps

    def _has_room_for_next(self) -> bool:
        if self._arrivals.next_s == inf or len(self._reading) + self._decoding.size >= self._server.max_batch:
            return False
        return bool(self._arrivals.next_prompt_tokens + self._arrivals.next_output_tokens <= self._free_tokens)

    def _can_start_next(self) -> bool:
        return self._arrivals.next_s <= self._now_s and self._has_room_for_next()

    def _start_next(self) -> Slot:
        sequence = self._arrivals.take(self._now_s)
        if self._prefix_blocks:
            blocks = self._prefix_blocks[sequence.position]
            sequence.length = sequence.cached_tokens = self._prefixes.cached_tokens(blocks, sequence.prompt_tokens)
        # The prefill gives the first token.
        sequence.decode_steps = ceil((sequence.output_tokens - 1) / self._server.tokens_per_step)
        self._free_tokens -= sequence.reserved_tokens
        self._reading.append(sequence)
        return sequence

    def _prefill(self) -> None:
        """Run one step that reads prompts. With static shapes it reads one, and decoding waits."""
        server = self._server
        first = self._reading[0] if self._reading else self._start_next()
        cached = first.length
        tokens = self._read(first, server.chunk_tokens or inf)
        while not server.has_static_shapes and self._can_start_next():
            if server.chunk_tokens:
                room_tokens = server.chunk_tokens - tokens
                if room_tokens <= 0:
                    break
            else:
                room_tokens = min(PACKED_TOKENS, server.max_len) - tokens
                if room_tokens < self._arrivals.next_prompt_tokens:
                    break
            tokens += self._read(self._start_next(), room_tokens)

        riders = 0 if server.has_static_shapes else self._decoding.size
        context = self._decoding.mean_length if riders else 0
        step_s = self._times.prefill_s(tokens, cached, riders, context) + riders * server.sampling_s
        if self._unpadded:
            first.prefill_padding_s += max(step_s - self._unpadded.prefill_s(tokens, cached), 0)
        self._pass_time("mixed" if riders else "prefill", step_s, count=1)
        if riders:
            # They decode in this step too, and what it takes beyond a decode step is their stall.
            decode_s = self._times.decode_s(riders, context, 0) + riders * server.sampling_s
            self._decoding.advance(1, min(decode_s, step_s), padding_s=0)

        started, self._reading = self._reading, []
        for sequence in started:
            if sequence.length == sequence.prompt_tokens:
                self._give_first_token(sequence)
            else:
                self._reading.append(sequence)
        self._finish_sequences()
        if self._prefix_blocks:
            self._prefixes.shrink_to(self._free_tokens)

    @staticmethod
    def _read(sequence: Slot, most_tokens: float) -> int:
        tokens = int(min(sequence.prompt_tokens - sequence.length, most_tokens))
        sequence.length += tokens
        return tokens

    def _give_first_token(self, sequence: Slot) -> None:
        sequence.first_token_s = self._now_s
        if self._prefix_blocks:
            self._prefixes.add(self._prefix_blocks[sequence.position], sequence.prompt_tokens)
        self._decoding.join(sequence)

    def _decode(self) -> None:
        """Run decode steps until a sequence ends, a bucket is full, or a request arrives that could start."""
        sequences = self._decoding.size
        per_step = self._server.tokens_per_step
        mean_length = self._decoding.mean_length
        longest = floor(self._decoding.longest) + 1  # With the token that the step adds.
        sampling_s = sequences * self._server.sampling_s

        count = self._decoding.steps_to_next_end
        room_tokens = self._times.steady_until(longest) - longest
        if room_tokens < count * per_step:
            count = max(floor(room_tokens / per_step), 0) + 1
        if self._has_room_for_next():
            first_step_s = self._times.decode_s(sequences, mean_length + 1, longest) + sampling_s
            count = min(count, max(ceil((self._arrivals.next_s - self._now_s) / first_step_s), 1))

        # The step in the middle of the run has the mean time.
        middle_length = mean_length + 1 + per_step * (count - 1) / 2
        step_s = self._times.decode_s(sequences, middle_length, longest)
        padding_s = max(step_s - self._unpadded.decode_s(sequences, middle_length, longest), 0) if self._unpadded else 0
        step_s += sampling_s
        self._pass_time("decode", count * step_s, count)
        self._decoding.advance(count, step_s, padding_s)
        self._finish_sequences()

    def _finish_sequences(self) -> None:
        for sequence in self._decoding.take_finished():
            self._free_tokens += sequence.reserved_tokens
            self._arrivals.finish(sequence, self._now_s)

    def _pass_time(self, kind: Literal["prefill", "decode", "mixed"], time_s: float, count: int) -> None:
        start_s = self._now_s
        self._now_s += time_s
        if len(self._steps) < self._kept_steps:
            batch = self._decoding
            cache_tokens = round(sum(sequence.length for sequence in self._reading) + batch.size * batch.mean_length)
            present = len(self._reading) + batch.size
            self._steps.append(Steps(self._arrivals.replica, kind, start_s, self._now_s, count, present, cache_tokens))
