"""The built-in demo: a small vision transformer with a convolutional stem. It needs no download."""

import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            self.qkv(self.attention_norm(tokens)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        mixed = functional.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.project(mixed.transpose(1, 2).flatten(2))
        return torch.add(tokens, self.down(functional.gelu(self.up(self.mlp_norm(tokens)))))


class DemoClassifier(nn.Module):
    def __init__(self, width: int = 512, depth: int = 6, classes: int = 10_000) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 64, 4, 4), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, width, 4, 4))
        self.blocks = nn.Sequential(*(Block(width, heads=8) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        tokens = self.blocks(self.stem(images).flatten(2).transpose(1, 2).contiguous())
        logits: torch.Tensor = self.head(self.norm(tokens).mean(1))
        return logits


def demo(batch: int = 1) -> tuple[nn.Module, tuple[torch.Tensor]]:
    return DemoClassifier(), (torch.randn(batch, 3, 256, 256),)
