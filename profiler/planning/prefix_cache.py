"""The blocks of earlier prompts that a replica still holds."""

from collections import OrderedDict
from collections.abc import Sequence

from neuronscope.profiler.planning.load import Load


class PrefixCache:
    """Blocks by id. When room runs out, the one that was used longest ago goes first."""

    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def cached_tokens(self, blocks: Sequence[int], prompt_tokens: int) -> int:
        """Count a prompt's leading tokens that are held. Its last token is always read, to give the first logits."""
        held = next((position for position, block in enumerate(blocks) if block not in self._blocks), len(blocks))
        return min(held * self._block_tokens, prompt_tokens - 1)

    def add(self, blocks: Sequence[int], prompt_tokens: int) -> None:
        """Keep a prompt's whole blocks. Its later ones are evicted first, as they are useless without the earlier."""
        for block in reversed(blocks[: prompt_tokens // self._block_tokens]):
            self._blocks[block] = None
            self._blocks.move_to_end(block)

    def shrink_to(self, room_tokens: float) -> None:
        while self._blocks and len(self._blocks) * self._block_tokens > room_tokens:
            self._blocks.popitem(last=False)


def repeated_share(load: Load) -> float:
    """Return the share of the prompts' tokens that one cache would hold, if it met them all and evicted none."""
    cache = PrefixCache(load.block_tokens)
    repeated_tokens = 0
    for blocks, prompt_tokens in zip(load.prefix_blocks or (), load.prompt_tokens.tolist(), strict=False):
        repeated_tokens += cache.cached_tokens(blocks, prompt_tokens)
        cache.add(blocks, prompt_tokens)
    return repeated_tokens / int(load.prompt_tokens.sum())
