"""How many guessed tokens the target model accepts."""


def expected_tokens(acceptance: float, guesses: int) -> float:
    """Return the mean number of tokens that one pass of the target settles.

    A pass settles its own token, and each guess up to the first wrong one (Leviathan et al., 2023).
    """
    return sum(acceptance**count for count in range(guesses + 1))


def common_length(guesses: list[int], chosen: list[int]) -> int:
    """Return how many guesses match the target's choices, before the first that does not."""
    for index, guess in enumerate(guesses):
        if guess != chosen[index]:
            return index
    return len(guesses)


class AcceptanceCounter:
    """A counter of the guesses that the target accepts. Without weights, it accepts them at an assumed rate."""

    def __init__(self, assumed_rate: float | None) -> None:
        self._assumed_rate = assumed_rate
        # An assumed rate gives fractions of a guess, which carry over to the next pass. Starting at a half rounds the
        # running total to the nearest whole guess.
        self._carried_guesses = 0.5
        self._accepted = 0
        self._tested = 0

    def count_accepted(self, guesses: list[int], chosen: list[int]) -> int:
        """Return how many of one pass's guesses are accepted, and add them to the totals."""
        if self._assumed_rate is None:
            count = common_length(guesses, chosen)
        else:
            self._carried_guesses += expected_tokens(self._assumed_rate, len(guesses)) - 1
            count = min(int(self._carried_guesses), len(guesses))
            self._carried_guesses -= count
        self._accepted += count
        # Guesses after the first wrong one were never put to the test.
        self._tested += min(count + 1, len(guesses))
        return count

    @property
    def acceptance(self) -> float | None:
        """Return the assumed rate, or else the share of the tested guesses that were accepted."""
        if self._assumed_rate is not None:
            return self._assumed_rate
        return self._accepted / self._tested if self._tested else None
