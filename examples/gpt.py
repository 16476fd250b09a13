"""A small byte-level GPT whose attention function is an argument."""

from collections.abc import Callable

import torch
from torch import nn

VOCABULARY = 256
HEAD_DIM = 64

# Causal attention over q, k and v of shape (batch, seq, heads, dim).
Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Block(nn.Module):
    def __init__(self, width: int, attention: Attention) -> None:
        super().__init__()
        self.attention = attention
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.project = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, x: torch.Tensor, rotations: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD_DIM)).unbind(2)
        x = x + self.project(self.attention(rotate(q, rotations), rotate(k, rotations), v).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, layers: int, heads: int, attention: Attention) -> None:
        super().__init__()
        width = heads * HEAD_DIM
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width, attention) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        rotations = rotary_table(tokens.size(1), tokens.device)
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, rotations)
        return self.head(x)


def rotary_table(length: int, device: torch.device) -> torch.Tensor:
    """A unit complex number for each position and pair of channels: (seq, 1, HEAD_DIM / 2)."""
    frequencies = 10000.0 ** (torch.arange(0, HEAD_DIM, 2, device=device) / -HEAD_DIM)
    angles = torch.arange(length, device=device)[:, None, None] * frequencies
    return torch.complex(angles.cos(), angles.sin())


def rotate(x: torch.Tensor, rotations: torch.Tensor) -> torch.Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotations).flatten(-2).to(x.dtype)
