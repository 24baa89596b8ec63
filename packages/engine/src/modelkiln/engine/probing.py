"""Running an engine's own plan and weights with taps on, to see what each layer gives."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import numpy.typing as npt

from modelkiln.contract.cpu import thread_count
from modelkiln.contract.errors import RunnerError
from modelkiln.contract.manifest import FileRecord, Manifest, hash_file
from modelkiln.engine import _native
from modelkiln.engine.plan import PLAN, WEIGHTS, Op, Plan
from modelkiln.engine.runners import abi
from modelkiln.engine.runners.choice import load_runner
from modelkiln.engine.scheduler import step_rows
from modelkiln.engine.sessions import open_session, place
from modelkiln.engine.weights import read_weights

Floats = npt.NDArray[np.float32]

EMBEDDINGS = "inputs_embeds"  # the name of what the plan's `embed` gives


class Probe:
    """One sequence, a step at a time. It runs altered weights too, to show where they differ."""

    def __init__(self, folder: Path, threads: int | None = None, runner: str | None = None) -> None:
        manifest = Manifest.read(folder, "engine")
        manifest.check_sizes(folder, [WEIGHTS])
        as_found = FileRecord(manifest.files[WEIGHTS].size, hash_file(folder / WEIGHTS))
        weights = read_weights(folder, replace(manifest, files={WEIGHTS: as_found}))
        library, plan = place(load_runner(runner), folder, manifest, Plan.read(folder / PLAN))
        self._widths = {name: op.out.width for op in plan.ops if op.out and (name := _name(op))}
        self._plan = replace(plan, ops=tuple(_with_taps(plan.ops)))
        self.runner: str = library.name
        self._session = open_session(folder, self._plan, weights, library, thread_count(threads))

    @property
    def layers(self) -> list[str]:
        return [name for name in self._widths if name != EMBEDDINGS]

    def step(
        self,
        start: int,
        ids: Sequence[int],
        positions: Sequence[Sequence[int]],
        embeddings: Mapping[int, Floats],
    ) -> tuple[dict[str, Floats], Floats]:
        """Each layer's output and the logits for `ids`, which follow `start` cached tokens.

        `positions` has three for each id. `embeddings` replace the ids at their places in the
        sequence. What the runner did not reach, having met a NaN or an overflow, is NaN.
        """
        end, switch = start + len(ids), self._plan.long_rope_after
        shift = switch if end > switch else 0
        pages = array("i", range(-(-end // abi.PAGE_SLOTS)))
        hidden = np.full((len(ids), sum(self._widths.values())), np.nan, np.float32)
        logits = np.full((len(ids), self._plan.logits.width), np.nan, np.float32)
        size, wants = step_rows(self._plan.limits), abi.WANT_LOGITS | abi.WANT_HIDDEN
        for first in range(0, len(ids), size):
            rows: list[bytes] = []
            lines: list[bytes] = []
            for index in range(first, min(first + size, len(ids))):
                at, given = start + index, (ids[index], abi.NONE)
                if at in embeddings:
                    given = (abi.NONE, len(lines))
                    lines.append(embeddings[at].tobytes())
                rotary = (position + shift for position in positions[index])
                fields = (*given, abi.NONE, abi.NONE, at, *rotary, 0, at + 1, 0, 0, wants, abi.NONE)
                rows.append(abi.ROW.pack(*fields))
            try:
                self._session.step(
                    b"".join(rows),
                    pages,
                    logits=logits[first : first + size].data,
                    embeddings=array("f", b"".join(lines)),
                    hidden_out=hidden[first : first + size].data,
                )
            except _native.Failure as failure:
                if failure.args[0] != abi.NOT_FINITE:
                    raise RunnerError(f"The runner refused a step: {failure.args[1]}.") from None
        columns = np.split(hidden, np.cumsum(list(self._widths.values()))[:-1], axis=1)
        return dict(zip(self._widths, columns, strict=True)), logits


def _name(op: Op) -> str:
    return op.layer or (EMBEDDINGS if op.kind == "embed" else "")


def _with_taps(ops: Sequence[Op]) -> Iterator[Op]:
    """A tap directly follows its operation, as the next one may take over the buffer."""
    for op in ops:
        yield op
        if op.out and _name(op):
            yield Op("tap", a=op.out)
