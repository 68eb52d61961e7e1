"""The time that a server spends on its host, beside the emulated programs."""

from msgspec import Struct

from neuronscope.runtime.hardware.catalog import read_data

_FITTED = read_data("calibrated.toml")["constants"]["serving"]

OVERHEAD_BAND = 0.5
"""The server's own time may be wrong by this share of itself.

Beyond its emulated time, one model's decode step took from 4 to 9 ms on the three hosts that were measured.
"""
SAMPLING_PASSES = 2
"""To choose a sequence's token, the host goes over its logits once for their softmax, and once to draw from that."""


class Overhead(Struct, frozen=True, kw_only=True):
    """Both constants are fitted to measured servers, and neither depends on the model."""

    step_us: float = _FITTED["step_us"]
    """The device idles for one turn of the server's loop, which takes the last tokens and builds the next inputs.

    On Neuron the two take turns. A GPU's server prepares a decode step during the one before, so there only a step
    that reads prompts waits. The loop never sees the model's layers, and measured times do not grow with them.
    """
    host_logit_ns: float = _FITTED["host_logit_ns"]
    """With `--sampling host`, going over a logit takes this long.

    The host first unpacks those of the whole batch, and then chooses a token for each sequence that is present.
    """
