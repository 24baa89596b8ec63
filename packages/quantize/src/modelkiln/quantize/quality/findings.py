"""What comparing a quantized graph with the float one found."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from modelkiln.quantize.layers import LayerRecord

OUTLYING = 250.0  # times the usual channel, which then rounds to zero


@dataclass(frozen=True)
class Scores:
    data: str  # what they were measured on
    outputs: dict[str, float]  # the SQNR of each, in decibels
    top1: float | None = None  # how often the highest logit is the same
    kl: float | None = None  # these three are of language models
    perplexity: float | None = None
    float_perplexity: float | None = None

    @property
    def sqnr(self) -> float:
        return min(self.outputs.values())


@dataclass(frozen=True)
class Trace:
    sqnr: dict[LayerRecord, float] = field(default_factory=dict)  # of each layer's result
    outliers: dict[LayerRecord, float] = field(default_factory=dict)  # of its input's channels


@dataclass(frozen=True)
class Quality:
    scores: Scores
    trace: Trace

    def lines(self) -> Iterator[str]:
        scores, figures = self.scores, []
        if scores.kl is None:
            several = len(scores.outputs) > 1
            worst = sorted(scores.outputs.items(), key=lambda pair: pair[1])[:3]
            each = (f"{sqnr:.1f} dB{f' in {name}' * several}" for name, sqnr in worst)
            figures.append(f"SQNR {', '.join(each)}")
        else:
            figures.append(f"KL {scores.kl:.3g}")
        if scores.top1 is not None:
            figures.append(f"top-1 agreement {scores.top1:.1%}")
        if scores.perplexity is not None:
            figures.append(
                f"perplexity {scores.perplexity:.2f}, from {scores.float_perplexity:.2f}"
            )
        yield f"against the source: {'; '.join(figures)}"
        yield f"measured on {scores.data}"
        yield from self.advice()

    def advice(self) -> Iterator[str]:
        if outliers := self.trace.outliers:
            layer = max(outliers, key=outliers.__getitem__)
            more = f" ({len(outliers) - 1} more have such a channel)" * (len(outliers) > 1)
            yield (
                f"{layer.name} rounds its input to 8 bits, but one channel of that is "
                f"{outliers[layer]:,.0f} times the rest{more}. "
                f"For float activations add {layer.float_option}"
            )

    def as_json(self) -> dict[str, Any]:
        scores = self.scores
        figures = {
            "kl": scores.kl,
            "top1_agreement": scores.top1,
            "perplexity": scores.perplexity,
            "source_perplexity": scores.float_perplexity,
            "sqnr_db": scores.sqnr,
        }
        return {
            "data": scores.data,
            **{k: v if math.isfinite(v) else None for k, v in figures.items() if v is not None},
            "output_sqnr_db": scores.outputs,
        }
