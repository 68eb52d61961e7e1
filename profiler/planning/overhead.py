"""The time that a server spends on its host, beside the emulated programs."""

from msgspec import Struct

from neuronscope.runtime.hardware.catalog import read_data

_FITTED = read_data("calibrated.toml")["constants"]["serving"]


class Overhead(Struct, frozen=True, kw_only=True):
    """Both constants are fitted to measured servers, and neither depends on the model."""

    step_us: float = _FITTED["step_us"]
    """The device waits this long while the server prepares a step of a generating model.

    A GPU's server prepares a decode step during the one before, so there only a step that reads prompts waits.
    """
    host_logit_ns: float = _FITTED["host_logit_ns"]
    """With `--sampling host`, choosing a token takes this long for each logit."""
