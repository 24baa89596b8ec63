"""What `verify` found, as text and as JSON."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from modelkiln.cli.verify.comparison import Errors, Tolerance
from modelkiln.cli.verify.sources import Source

ENDING = "after the last layer"


@dataclass(frozen=True)
class Result:
    subject: str
    mode: str
    source: Source
    inputs: str
    tolerance: Tolerance
    errors: Errors
    damage: str | None  # why changed files fail it, whatever its errors
    notes: list[str]

    @property
    def stages(self) -> dict[str, float]:
        layers = self.errors.layers
        return layers | {ENDING: self.errors.ending} if layers else {}

    @property
    def first_divergence(self) -> str | None:
        return next((name for name, e in self.stages.items() if e > self.tolerance.layer), None)

    @property
    def worst_output(self) -> float:
        return max(self.errors.outputs.values())

    @property
    def passed(self) -> bool:
        within = self.first_divergence is None and self.worst_output <= self.tolerance.output
        return within and not self.damage

    def as_json(self) -> dict[str, Any]:
        """An error is null where there was a NaN, an infinity or another shape."""

        def finite(errors: dict[str, float]) -> dict[str, float | None]:
            return {name: e if math.isfinite(e) else None for name, e in errors.items()}

        return {
            "subject": self.subject,
            "mode": self.mode,
            "passed": self.passed,
            "first_divergence": self.first_divergence,
            "source": {"kind": self.source.kind, "name": self.source.name},
            "inputs": self.inputs,
            "tolerance": asdict(self.tolerance),
            "outputs": finite(self.errors.outputs),
            "layers": finite(self.stages),
            "top_token_agreement": self.errors.agreement,
            "notes": self.notes,
        }

    def lines(self) -> Iterator[str]:
        how = "in onnxruntime" if self.source.graphs else "in transformers"
        kind = "fp32 graph" if self.source.graphs else "checkpoint"
        yield f"{self.subject} ({self.mode})"
        yield f"  source: the {kind} {self.source.name}, {how}"
        yield f"  inputs: {self.inputs}"
        if stages := self.stages:
            worst = max(stages, key=stages.__getitem__)
            figure = _against(stages[worst], self.tolerance.layer)
            yield f"  worst of {len(stages) - 1} layers: {worst}, {figure}"
        for name, error in self.errors.outputs.items():
            yield f"  {name}: {_against(error, self.tolerance.output)}"
        if self.errors.agreement is not None:
            yield f"  same top token: {self.errors.agreement:.0%}"
        yield from (f"  note: {note}" for note in self.notes)
        yield f"  {self._verdict()}"

    def _verdict(self) -> str:
        if self.passed:
            return "PASSED"
        if first := self.first_divergence:
            figure = _against(self.stages[first], self.tolerance.layer)
            if first == ENDING:
                return f"FAILED: diverges after the last layer, {figure}"
            hint = " (or what comes before it)" if first == next(iter(self.stages)) else ""
            return f"FAILED: first diverges at {first}{hint}, {figure}"
        if self.damage:
            return f"FAILED: {self.damage}"
        spread = (
            ", though no one layer is: their errors add up. A finer mode would keep more."
            if self.stages
            else ""
        )
        return f"FAILED: the outputs are past the tolerance{spread}"


@dataclass(frozen=True)
class Report:
    results: list[Result]
    skipped: dict[str, str]  # the reason, by subject

    @property
    def passed(self) -> bool:
        return all(result.passed for result in self.results)

    def as_json(self) -> dict[str, Any]:
        results = [result.as_json() for result in self.results]
        return {"passed": self.passed, "results": results, "skipped": self.skipped}

    def __str__(self) -> str:
        lines = [f"{name}\n  not verified: {reason}" for name, reason in self.skipped.items()]
        return "\n".join(lines + [line for result in self.results for line in result.lines()])


def _against(error: float, tolerance: float) -> str:
    if not math.isfinite(error):
        return "NaN, infinity or another shape"
    return f"error {error:.2g} (tolerance {tolerance:g})"
