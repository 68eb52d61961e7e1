"""The settings that say how many tokens to generate, and by which method."""

from dataclasses import dataclass

from neuronscope.profiler.generation.strategies import Lookahead


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    max_new_tokens: int
    draft: str | None = None
    speculation_length: int = 4
    """The draft guesses this many tokens for each pass of the target."""
    lookahead: Lookahead | None = None
    acceptance: float | None = None
    """If this is given, guesses are assumed to hold at this rate, and no values are computed."""

    @property
    def method(self) -> str:
        if self.draft:
            return "speculative"
        return "lookahead" if self.lookahead else "greedy"

    @property
    def makes_guesses(self) -> bool:
        return self.method != "greedy"

    @property
    def width(self) -> int:
        """Return the number of tokens in one pass of the target."""
        if self.draft:
            return self.speculation_length + 1
        return self.lookahead.width if self.lookahead else 1
