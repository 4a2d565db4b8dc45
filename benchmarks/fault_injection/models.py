"""The models. Each calls `self.probe` once, halfway through, which is where a fault is injected."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 64


class Probe(nn.Module):
    """The only `tanh` in a model, so that every format can find it. Its last axis is `WIDTH`."""

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return torch.tanh(hidden)


class Block(nn.Module):
    """Causal attention and a gated MLP, as in Llama."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH, 1e-5), nn.RMSNorm(WIDTH, 1e-5)
        self.qkv, self.project = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.attention_norm(hidden)).unflatten(-1, (3, 4, -1))
        attended = F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4), is_causal=True)
        hidden = hidden + self.project(attended.transpose(1, 2).flatten(2))
        gate, value = self.up(self.mlp_norm(hidden)).chunk(2, -1)
        return hidden + self.down(F.silu(gate) * value)


class ChannelsLast(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.inner(hidden.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class Stack(nn.Module):
    def __init__(self, create_layer: Callable[[], nn.Module], depth: int) -> None:
        super().__init__()
        self.front = nn.Sequential(*(create_layer() for _ in range(depth // 2)))
        self.probe = Probe()
        self.back = nn.Sequential(*(create_layer() for _ in range(depth // 2)))
        self.head = nn.Linear(WIDTH, 100)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.head(self.back(self.probe(self.front(hidden))))


def create_mlp_layer() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU())


def create_convolution() -> nn.Module:
    convolution = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
    nn.init.kaiming_normal_(convolution.weight)
    return ChannelsLast(nn.Sequential(convolution, nn.BatchNorm2d(WIDTH), nn.ReLU()))


class Architecture(NamedTuple):
    create_layer: Callable[[], nn.Module]
    depth: int
    input_shape: tuple[int, ...]

    def build(self, dtype: torch.dtype, seed: int = 0) -> tuple[Stack, torch.Tensor]:
        """Return a model in evaluation mode and an input for it."""
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            model = Stack(self.create_layer, self.depth).eval().to(dtype)
            return model, torch.randn(self.input_shape).to(dtype)


ARCHITECTURES = {
    "transformer, 2 layers": Architecture(Block, 2, (2, 16, WIDTH)),
    "transformer, 8 layers": Architecture(Block, 8, (2, 16, WIDTH)),
    "MLP, 6 layers": Architecture(create_mlp_layer, 6, (32, WIDTH)),
    "CNN, 4 layers": Architecture(create_convolution, 4, (2, 4, 4, WIDTH)),
}
