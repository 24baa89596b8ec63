"""Fitting a head to the base model's states: the batches, the loss and the optimiser."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from modelkiln.export.architecture import Decoder
from modelkiln.export.eagle.head import WINDOW, Head, Sizes
from modelkiln.export.eagle.teacher import Lessons

BATCH = 4  # windows
# Drafting goes on from its own state at one position in 4, twice at one in 8, thrice at one in 16.
_THINNING = (4, 8, 16)
_DEPTH_WEIGHTS = (1.0, 0.5, 0.3, 0.2)
_STATE_WEIGHT = 2.0  # of the states' relative squared error, beside the cross-entropy
_COMMON_TOKENS = 2048  # the softmax is over these and the batch's own
_MATRIX_RATE, _GAIN_RATE, _MOMENTUM, _DECAY = 0.02, 0.01, 0.9, 0.02
_WARM_UP, _COOL_DOWN = 0.02, 0.6  # shares of the run
_HELD_OUT, _SCORED = 0.015, 16  # a share of the text, and the most windows of it
_SAMPLE = 16_384  # tokens that the starting weights are fitted to


@dataclass(frozen=True)
class Base:
    decoder: Decoder
    embedding: Tensor
    lm_head: Tensor  # times the model's scale for logits


@dataclass(frozen=True)
class Score:
    loss: float
    agreement: tuple[float, ...]  # how often the first choice is the base's, at each depth


class Fitting:
    def __init__(self, base: Base, lessons: Lessons, seed: int) -> None:
        self.step = 0
        self._base, self._lessons, self._seed = base, lessons, seed
        decoder = base.decoder
        count = len(lessons.tokens)
        self._window = min(WINDOW, count // 4)
        self._trained = count - max(int(count * _HELD_OUT), self._window + 1)
        seen = torch.bincount(lessons.tokens, minlength=decoder.vocab_size)
        # Among equals, a lower id is the commoner token in most tokenizers.
        self.by_frequency = seen.argsort(descending=True, stable=True)

        lines = torch.arange(0, self._trained, max(1, count // _SAMPLE))
        now, then = (lessons.states[at].float() for at in (lines, lines + 1))
        sizes = now.norm(dim=1)
        usual = sizes <= 4 * sizes.median()  # an attention sink would swamp the rest
        hidden = decoder.hidden_size
        taps, wanted = now[usual, :-hidden], then[usual, -hidden:]
        self._spread = wanted.var(0).sum().item()
        scales = (x.square().mean(0).sqrt().clamp(min=1e-6) for x in (taps, wanted))
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            shape = Sizes(hidden, decoder.mlp_size, decoder.heads, decoder.head_dim)
            self.head = Head(shape, *scales)
        self.head.start_from(taps, base.embedding[lessons.tokens[lines + 1]][usual], wanted)
        self._matrices = [
            weight for weight in self.head.parameters() if weight is not self.head.gains
        ]
        self._momenta = [torch.zeros_like(matrix) for matrix in self._matrices]
        self._adam = torch.optim.Adam([self.head.gains], betas=(0.9, 0.95))

    @property
    def steps_per_epoch(self) -> int:
        return max(1, (self._trained // self._window - 1) // BATCH)

    def advance(self, share: float) -> float:
        """One step, with `share` of the whole run behind it. Returns the batch's loss."""
        epoch, batch = divmod(self.step, self.steps_per_epoch)
        # Each epoch cuts the text at other places.
        draws = torch.Generator().manual_seed(self._seed * 1_000_003 + epoch)
        shift = torch.randint(self._window, (), generator=draws)
        order = torch.randperm(self._trained // self._window - 1, generator=draws)
        loss, _ = self._loss(order[batch * BATCH :][:BATCH] * self._window + shift, self.step)
        self.head.zero_grad()
        loss.backward()
        pace = min(1.0, 0.2 + share / _WARM_UP, max(0.02, (1 - share) / _COOL_DOWN))
        self._adam.param_groups[0]["lr"] = _GAIN_RATE * pace
        self._adam.step()
        for matrix, momentum in zip(self._matrices, self._momenta, strict=True):
            _muon(matrix, momentum, _MATRIX_RATE * pace)
        self.step += 1
        return float(loss.item())

    def score(self) -> Score:
        """On the end of the text, which is not trained on."""
        end = len(self._lessons.tokens) - self._window
        firsts = torch.arange(self._trained, end, self._window)[:_SCORED]
        with torch.no_grad():
            loss, agreement = self._loss(firsts, 0)
        return Score(loss.item(), agreement)

    def state(self) -> dict[str, Any]:
        head, adam = self.head.state_dict(), self._adam.state_dict()
        return {"step": self.step, "head": head, "adam": adam, "momenta": self._momenta}

    def restore(self, state: dict[str, Any]) -> None:
        self.head.load_state_dict(state["head"])
        self._adam.load_state_dict(state["adam"])
        self.step, self._momenta = state["step"], state["momenta"]

    def _loss(self, firsts: Tensor, seed: int) -> tuple[Tensor, tuple[float, ...]]:
        base, lessons, hidden = self._base, self._lessons, self._base.decoder.hidden_size
        lines = firsts[:, None] + torch.arange(self._window + 1)
        states = lessons.states[lines].float()
        tokens, counted = (x[lines[:, 1:]] for x in (lessons.tokens, lessons.follows))
        common = self.by_frequency[:_COMMON_TOKENS]
        lm_head = base.lm_head[torch.cat([common, tokens.flatten()]).unique()]
        wanted = states[:, 1:, -hidden:]
        logits = functional.linear(wanted, lm_head)
        if cap := base.decoder.logit_cap:
            logits = cap * torch.tanh(logits / cap)
        targets, choices = logits.softmax(-1), logits.argmax(-1)

        draws = torch.Generator().manual_seed(seed)
        order = torch.randperm(self._window - len(_THINNING), generator=draws)
        starts = [order[: max(1, self._window // every)] for every in _THINNING]
        depths = self.head.unroll(states[:, :-1, :-hidden], base.embedding[tokens], starts)
        total, agreement = torch.zeros(()), []
        for weight, (at, found) in zip(_DEPTH_WEIGHTS, depths, strict=True):
            guess = functional.linear(found, lm_head).log_softmax(-1)
            loss = -(targets[:, at] * guess).sum(-1)
            loss = loss + _STATE_WEIGHT * (found - wanted[:, at]).square().sum(-1) / self._spread
            total = total + weight * (loss * counted[:, at]).mean()
            if not torch.is_grad_enabled():
                agreement.append((guess.argmax(-1) == choices[:, at]).float().mean().item())
        return total / sum(_DEPTH_WEIGHTS), tuple(agreement)


def _muon(matrix: Tensor, momentum: Tensor, rate: float) -> None:
    """Step along the momentum, with its singular values set to 1.

    torch.optim.Muon iterates in bf16, which most CPUs emulate. One eigendecomposition costs less.
    """
    assert matrix.grad is not None
    update = matrix.grad.lerp(momentum.lerp_(matrix.grad, 1 - _MOMENTUM), _MOMENTUM)
    rows, columns = update.shape
    wide = (update if rows <= columns else update.T) / update.norm().clamp(min=1e-12)
    squares, vectors = torch.linalg.eigh(wide @ wide.T)
    wide = (vectors * (squares.clamp(min=0) + 1e-6).rsqrt()) @ vectors.T @ wide
    matrix.data.mul_(1 - rate * _DECAY)
    matrix.data.sub_(
        wide if rows <= columns else wide.T, alpha=rate * max(1, rows / columns) ** 0.5
    )
