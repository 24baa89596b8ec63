"""The draft head in torch, in the form that trains fastest, and its published tensors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

WINDOW = 256  # positions that the head is trained on at once, and so may attend to
ROPE_THETA, EPSILON = 10_000.0, 1e-6
_RIDGE = 0.1


@dataclass(frozen=True)
class Sizes:
    hidden: int
    mlp: int
    heads: int
    head_dim: int


class Head(nn.Module):  # type: ignore[misc]
    """The embedding and lm_head are the base's own and stay as they are, so they are not here.

    The format lets the new token reach the residual only through attention. So every head has its
    own values, and starts out attending to its own position, with equal queries and keys.
    """

    def __init__(self, sizes: Sizes, tap_scale: Tensor, output_scale: Tensor) -> None:
        """The scales are the RMS of each channel of the base's tapped and final states."""
        super().__init__()
        self.sizes = sizes
        hidden, inner = sizes.hidden, sizes.heads * sizes.head_dim
        self.tap_scale, self.output_scale = nn.Buffer(tap_scale), nn.Buffer(output_scale)

        def noise(outputs: int, inputs: int) -> Tensor:
            return torch.randn(outputs, inputs) / math.sqrt(inputs)

        matching = 1.3 * noise(inner, 2 * hidden)
        self.fc = nn.Parameter(torch.zeros(hidden, 3 * hidden))
        self.q, self.k = nn.Parameter(matching), nn.Parameter(matching.clone())
        self.v = nn.Parameter(functional.pad(torch.eye(inner, hidden), (0, hidden)))
        self.o = nn.Parameter(torch.zeros(hidden, inner))
        self.gate = nn.Parameter(noise(sizes.mlp, hidden))
        self.up = nn.Parameter(noise(sizes.mlp, hidden))
        self.down = nn.Parameter(0.1 * noise(hidden, sizes.mlp))
        self.gains = nn.Parameter(torch.ones(4, hidden))

    def start_from(self, taps: Tensor, embeddings: Tensor, wanted: Tensor) -> None:
        """Become the best linear guess at the `wanted` states. Each has a line for each token."""
        values = functional.linear(_norm(embeddings, self.gains[0]), self.v[:, : self.sizes.hidden])
        values = values.detach()
        x = torch.cat([taps / self.tap_scale, values], 1)
        ridge = (_RIDGE * len(x) + x.shape[1]) * torch.eye(x.shape[1])
        weights = torch.linalg.solve(x.T @ x + ridge, x.T @ (wanted / self.output_scale))
        self.fc.data.copy_(weights[: taps.shape[1]].T)
        self.o.data.copy_(weights[taps.shape[1] :].T)
        self.gains.data[3] = (x[:1024] @ weights).square().mean().sqrt()

    def unroll(
        self, taps: Tensor, embeddings: Tensor, starts: list[Tensor]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For each depth of drafting: the positions that it reaches, and the normed states there.

        `taps` is [batch, T, 3H], and `embeddings` [batch, T, H] are of the tokens one further on.
        Depth 1 covers every position. Each deeper one goes on from the head's own state, as in
        drafting, but only from the positions in `starts`, of which each is a prefix of the last.
        """
        everywhere = torch.arange(taps.shape[1])
        state = functional.linear(taps / self.tap_scale, self.fc)
        query, keys, values = self._qkv(embeddings, state, everywhere)
        seen = everywhere[:, None] >= everywhere
        mixed = functional.scaled_dot_product_attention(query, keys, values, is_causal=True)
        state = self._finish(state, mixed)
        yield everywhere, self._output(state)
        paths: list[tuple[Tensor, Tensor]] = []
        for depth, origins in enumerate(starts, 1):
            count, positions = len(origins), origins + depth
            state = state[:, origins] if depth == 1 else state[:, :count]
            query, key, value = self._qkv(embeddings[:, positions], state, positions)
            paths = [(k[:, :, :count], v[:, :, :count]) for k, v in (*paths, (key, value))]
            own = torch.eye(count, dtype=torch.bool).repeat(1, depth)
            mixed = functional.scaled_dot_product_attention(
                query,
                torch.cat([keys, *(k for k, _ in paths)], 2),
                torch.cat([values, *(v for _, v in paths)], 2),
                torch.cat([seen[origins], own], 1),
            )
            state = self._finish(state, mixed)
            yield positions, self._output(state)

    def published(self) -> dict[str, Tensor]:
        layer = {
            "input_layernorm": self.gains[0],
            "hidden_norm": self.gains[1],
            "post_attention_layernorm": self.gains[2],
            **{f"self_attn.{name}_proj": getattr(self, name) for name in "qkvo"},
            **{f"mlp.{name}_proj": getattr(self, name) for name in ("gate", "up", "down")},
        }
        tensors = {f"midlayer.{name}": tensor for name, tensor in layer.items()}
        tensors |= {"fc": self.fc / self.tap_scale, "norm": self.gains[3] * self.output_scale}
        return {f"{name}.weight": tensor.detach().clone() for name, tensor in tensors.items()}

    def _qkv(self, embeddings: Tensor, state: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        both = torch.cat([_norm(embeddings, self.gains[0]), _norm(state, self.gains[1])], -1)
        query, key, value = (
            functional.linear(both, weight).unflatten(-1, (self.sizes.heads, -1)).transpose(1, 2)
            for weight in (self.q, self.k, self.v)
        )
        return _rotate(query, positions), _rotate(key, positions), value

    def _finish(self, state: Tensor, mixed: Tensor) -> Tensor:
        state = state + functional.linear(mixed.transpose(1, 2).flatten(2), self.o)
        x = _norm(state, self.gains[2])
        x = functional.silu(functional.linear(x, self.gate)) * functional.linear(x, self.up)
        return state + functional.linear(x, self.down)

    def _output(self, state: Tensor) -> Tensor:
        return _norm(state, self.gains[3] * self.output_scale)


def _norm(x: Tensor, gain: Tensor) -> Tensor:
    return functional.rms_norm(x, gain.shape, gain, EPSILON)


def _rotate(x: Tensor, positions: Tensor) -> Tensor:
    pairs = x.shape[-1] // 2
    angles = positions[:, None] * ROPE_THETA ** -(torch.arange(pairs) / pairs)
    (first, second), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
