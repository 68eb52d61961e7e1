"""Ways to get from the tokens so far to the next ones.

Each strategy yields the tokens that one pass of the target model settled. The caller appends them to `tokens` before
it asks for more. A guess is kept only where the target itself would have chosen it, so every strategy gives the tokens
of greedy decoding.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice

from neuronscope.profiler.generation.acceptance import AcceptanceCounter, common_length
from neuronscope.profiler.generation.decoder import Decoder


def greedy(target: Decoder, tokens: list[int]) -> Iterator[list[int]]:
    """Settle one token in each pass."""
    while True:
        chosen = target.predict(tokens[-1:])
        target.settled_length += 1
        yield chosen


def speculative(
    target: Decoder, draft: Decoder, tokens: list[int], guess_count: int, counter: AcceptanceCounter
) -> Iterator[list[int]]:
    """Let a small draft model guess several tokens, and check them all in one pass of the target."""
    while True:
        guesses = _draft_guesses(target, draft, tokens, guess_count)
        chosen = target.predict([tokens[-1], *guesses])
        accepted = counter.count_accepted(guesses, chosen)
        target.settled_length += accepted + 1
        draft.settled_length = min(draft.settled_length, target.settled_length)
        yield chosen[: accepted + 1]


def _draft_guesses(target: Decoder, draft: Decoder, tokens: list[int], guess_count: int) -> list[int]:
    sequence = list(tokens)
    while len(sequence) < len(tokens) + guess_count:
        (guess,) = draft.predict([draft.clamp_token(sequence[draft.settled_length])])
        draft.settled_length += 1
        # After a round in which every guess held, the draft has yet to read its own last one. That pass only catches
        # up, since the token after it is already known.
        if draft.settled_length == len(sequence):
            sequence.append(target.clamp_token(guess))
    return sequence[len(tokens) :]


@dataclass(frozen=True, slots=True)
class Lookahead:
    """The sizes of look-ahead decoding, which is Jacobi iteration with a pool of n-grams (Fu et al., 2024)."""

    window: int = 5
    """Jacobi iteration guesses this many future positions at once."""
    ngram: int = 4
    """Each n-gram has this many tokens."""
    guesses: int = 5
    """Each pass verifies this many n-grams from the pool."""

    @property
    def depth(self) -> int:
        """Return the number of tokens that follow an n-gram's first, which is also the window's number of levels."""
        return self.ngram - 1

    @property
    def width(self) -> int:
        """Return the number of tokens in one pass: the settled ones, the window, and the n-grams to verify."""
        return self.ngram + self.depth * (self.window + self.guesses)


class _NgramPool:
    """A pool that holds, for each token, the continuations that were most recently seen after it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._continuations: dict[int, list[list[int]]] = {}

    def add(self, ngram: list[int]) -> None:
        first, *continuation = ngram
        older = [other for other in self.continuations_of(first) if other != continuation]
        self._continuations[first] = [continuation, *older][: self._size]

    def continuations_of(self, token: int) -> list[list[int]]:
        return self._continuations.get(token, [])


class _TokenTree:
    """The tokens of one pass. Each attends to its ancestors and to the cache, but not to the other branches."""

    CACHE = -1
    """A token with this parent follows the cache directly."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []

    def add_chain(self, tokens: list[int], parent: int) -> list[int]:
        """Add tokens that follow one another, starting after the one at index `parent`. Return their indices."""
        indices = []
        for token in tokens:
            index = len(self.tokens)
            self.tokens.append(token)
            self.parents.append(parent)
            indices.append(index)
            parent = index
        return indices


def lookahead(target: Decoder, tokens: list[int], sizes: Lookahead, counter: AcceptanceCounter) -> Iterator[list[int]]:
    """Guess without a draft model. Each pass advances a window of Jacobi guesses, and verifies n-grams from a pool.

    A pass also reads the tokens that the last one settled. Reading them again, rather than moving them within the
    cache, keeps every pass the same program.
    """
    pool = _NgramPool(sizes.guesses)
    pooled_ngrams = 0
    levels = _initial_window(tokens, sizes)
    while True:
        while pooled_ngrams + sizes.ngram <= len(tokens):
            pool.add(tokens[pooled_ngrams : pooled_ngrams + sizes.ngram])
            pooled_ngrams += 1
        candidates = _candidates(pool, tokens[-1], sizes)

        tree = _TokenTree()
        tip = _add_settled_tokens(tree, tokens[target.settled_length :], sizes)
        columns = _add_window(tree, levels, tip)
        branches = [[tip, *tree.add_chain(candidate, tip)] for candidate in candidates]
        chosen = target.predict(tree.tokens, tree.parents)
        target.settled_length = len(tokens)

        # The choice after each column completes an n-gram, and joins the newest level of the window.
        for column in columns:
            pool.add([tree.tokens[index] for index in column] + [chosen[column[-1]]])
        levels = [*levels[1:], [chosen[column[-1]] for column in columns]]

        choices = [[chosen[index] for index in branch] for branch in branches]
        best = max(range(len(candidates)), key=lambda index: common_length(candidates[index], choices[index]))
        accepted = counter.count_accepted(candidates[best], choices[best])
        yield choices[best][: accepted + 1]


def _initial_window(tokens: list[int], sizes: Lookahead) -> list[list[int]]:
    """Return the levels of the window, oldest first. The first guesses are the known tokens, repeated."""
    repeated = cycle(tokens)
    return [list(islice(repeated, sizes.window)) for _ in range(sizes.depth)]


def _candidates(pool: _NgramPool, last_token: int, sizes: Lookahead) -> list[list[int]]:
    """Return the continuations to verify, padded so that every pass has the same number."""
    candidates = list(pool.continuations_of(last_token))
    while len(candidates) < sizes.guesses:
        candidates.append([last_token] * sizes.depth)
    return candidates


def _add_settled_tokens(tree: _TokenTree, unread: list[int], sizes: Lookahead) -> int:
    """Add the tokens that are not in the cache yet, padded to a whole n-gram. Return the index of the last real one."""
    tip = tree.add_chain(unread, _TokenTree.CACHE)[-1]
    padding = [unread[-1]] * (sizes.ngram - len(unread))
    tree.add_chain(padding, tip)
    return tip


def _add_window(tree: _TokenTree, levels: list[list[int]], tip: int) -> list[list[int]]:
    """Add the window, and return the indices of each of its columns, from the oldest level to the newest.

    The oldest level continues the text. A token of a later level continues its own column.
    """
    columns = []
    for position, head in enumerate(tree.add_chain(levels[0], tip)):
        later_tokens = [level[position] for level in levels[1:]]
        columns.append([head, *tree.add_chain(later_tokens, head)])
    return columns
