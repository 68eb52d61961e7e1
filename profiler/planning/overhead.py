"""The time that a server spends on its host, beside the emulated programs."""

from msgspec import Struct


class Overhead(Struct, frozen=True, kw_only=True):
    """Both constants are fitted to measured servers, and neither depends on the model."""

    step_us: float = 1500.0
    """Neuron's server schedules each step of a generating model while the device waits. A GPU's does so meanwhile."""
    host_logit_ns: float = 5.0
    """With `--sampling host`, choosing a token takes this long for each logit."""
