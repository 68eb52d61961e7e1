"""Ways to get from the tokens so far to the next ones. Each yields, for every pass of the target, what it settled.

They keep a guess only where the target itself would have chosen it, so all give greedy decoding's tokens.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice

from neuronscope.profiler.generation.decoder import Decoder


def expected_tokens(acceptance: float, guesses: int) -> float:
    """A pass settles its own token, and each guess up to the first wrong one (Leviathan et al., 2023)."""
    return sum(acceptance**count for count in range(guesses + 1))


class AcceptanceCounter:
    """Counts the guesses that the target agrees with, or, without weights, as many as the assumed rate gives."""

    def __init__(self, assumed: float | None) -> None:
        self._assumed, self._owed = assumed, 0.5
        self.accepted = self.judged = 0

    def agreed(self, guesses: list[int], chosen: list[int]) -> int:
        if self._assumed is None:
            count = common_length(guesses, chosen)
        else:
            self._owed += expected_tokens(self._assumed, len(guesses)) - 1
            count = min(int(self._owed), len(guesses))
            self._owed -= count
        # Guesses after the first wrong one were never put to the test.
        self.accepted, self.judged = self.accepted + count, self.judged + min(count + 1, len(guesses))
        return count

    @property
    def acceptance(self) -> float | None:
        return self._assumed if self._assumed is not None or not self.judged else self.accepted / self.judged


def common_length(guesses: list[int], chosen: list[int]) -> int:
    return next((index for index, guess in enumerate(guesses) if guess != chosen[index]), len(guesses))


def greedy(target: Decoder, tokens: list[int]) -> Iterator[list[int]]:
    while True:
        chosen = target.look(tokens[-1:])
        target.length += 1
        yield chosen


def speculative(
    target: Decoder, draft: Decoder, tokens: list[int], length: int, judge: AcceptanceCounter
) -> Iterator[list[int]]:
    while True:
        guessed = list(tokens)
        while len(guessed) < len(tokens) + length:
            # After a round in which every guess held, the draft has yet to read its own last one.
            known = min(guessed[draft.length], draft.stepper.config.vocab_size - 1)
            (token,) = draft.look([known])
            draft.length += 1
            guessed += [min(token, target.stepper.config.vocab_size - 1)] * (draft.length == len(guessed))
        chosen = target.look(guessed[len(tokens) - 1 :])
        count = judge.agreed(guessed[len(tokens) :], chosen)
        target.length += count + 1
        draft.length = min(draft.length, target.length)
        yield chosen[: count + 1]


@dataclass(frozen=True, slots=True)
class Lookahead:
    """Jacobi iteration with a pool of n-grams (Fu et al., 2024)."""

    window: int = 5
    ngram: int = 4
    guesses: int = 5

    @property
    def width(self) -> int:
        return self.ngram + (self.ngram - 1) * (self.window + self.guesses)


class _Pool:
    """For each token, the continuations that were last seen after it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._after: dict[int, list[list[int]]] = {}

    def add(self, ngram: list[int]) -> None:
        first, *rest = ngram
        self._after[first] = [rest, *(other for other in self.after(first) if other != rest)][: self._size]

    def after(self, token: int) -> list[list[int]]:
        return self._after.get(token, [])


def lookahead(target: Decoder, tokens: list[int], sizes: Lookahead, judge: AcceptanceCounter) -> Iterator[list[int]]:
    """One pass reads the tokens that the last settled, advances a window of Jacobi guesses, and checks n-grams.

    Settled tokens are read again rather than moved within the cache, which keeps every pass the same program.
    """
    pool, depth, pooled = _Pool(sizes.guesses), sizes.ngram - 1, 0
    start = list(islice(cycle(tokens), depth * sizes.window))
    levels = [start[level * sizes.window : (level + 1) * sizes.window] for level in range(depth)]
    while True:
        for first in range(pooled, len(tokens) - depth):
            pool.add(tokens[first : first + sizes.ngram])
        pooled = max(len(tokens) - depth, 0)
        fed: list[int] = []
        parents: list[int] = []
        unread = tokens[target.length :]
        tip = _chain(fed, parents, unread, -1)[-1]
        _chain(fed, parents, unread[-1:] * (sizes.ngram - len(unread)), tip)
        # The oldest level continues the text. Each later one continues its own column.
        oldest = _chain(fed, parents, levels[0], tip)
        columns = [
            [head, *_chain(fed, parents, [level[at] for level in levels[1:]], head)] for at, head in enumerate(oldest)
        ]
        candidates = pool.after(tokens[-1])
        padded = candidates + [tokens[-1:] * depth] * (sizes.guesses - len(candidates))
        branches = [[tip, *_chain(fed, parents, candidate, tip)] for candidate in padded]

        chosen = target.look(fed, parents)
        target.length = len(tokens)
        newest = [chosen[column[-1]] for column in columns]
        for column, token in zip(columns, newest, strict=True):
            pool.add([*(fed[index] for index in column), token])
        levels = [*levels[1:], newest]
        tried = [(guess, [chosen[index] for index in branch]) for guess, branch in zip(padded, branches, strict=True)]
        guess, results = max(tried, key=lambda pair: common_length(*pair))
        yield results[: judge.agreed(guess, results) + 1]


def _chain(fed: list[int], parents: list[int], tokens: list[int], parent: int) -> list[int]:
    """Add tokens that follow one another from `parent`, and give their places."""
    places = list(range(len(fed), len(fed) + len(tokens)))
    fed += tokens
    parents += [parent, *places][: len(tokens)]
    return places
