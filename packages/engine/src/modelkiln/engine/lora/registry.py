"""The adapters that an engine has loaded, by name."""

import itertools
import os
import weakref
from dataclasses import dataclass
from pathlib import Path

from modelkiln.contract import progress
from modelkiln.contract.errors import DamagedFileError, InputError, LimitError, RunnerError
from modelkiln.contract.manifest import Manifest
from modelkiln.contract.textfiles import read_json
from modelkiln.engine import _native
from modelkiln.engine.errors import engine_closed
from modelkiln.engine.lora import FOLDS
from modelkiln.engine.plan import PLAN, Plan
from modelkiln.engine.runners import abi


@dataclass(frozen=True, eq=False)
class Adapter:
    """The runner has an adapter's weights for as long as anything holds this object.

    So a request that began before an unload or a reload ends with the weights that it began with.
    """

    name: str
    id: int  # for a row of a step; given out again once this object is gone
    version: int  # never given out again, so it can key what was computed with these weights


class Adapters:
    """Safe to call from several threads, and during a step."""

    def __init__(
        self, folder: Path, plan: Plan, session: _native.Session, weights: memoryview
    ) -> None:
        self._folder, self._plan = folder, plan
        self._open: tuple[_native.Session, memoryview] | None = (session, weights)
        self._named: dict[str, Adapter] = {}
        self._versions = itertools.count(1)
        # Read now, as the folder may be rebuilt while the engine runs.
        self._folds = read_json(folder / FOLDS) if plan.limits.max_lora_rank else None
        self._hub_id = _hub_id(folder) if plan.limits.max_lora_rank else None

    @property
    def names(self) -> list[str]:
        return list(self._named)

    def load(self, name: str, path: str | os.PathLike[str]) -> None:
        """Replaces an adapter of the same name, unless the new one is refused."""
        if not isinstance(name, str) or not name:
            raise InputError(f"An adapter's name must be a string that is not empty, not {name!r}.")
        session, weights = self._opened()
        if self._folds is None:
            raise InputError(
                f"This engine takes no adapters, so it cannot load {path}. Build it with "
                "--max-lora-rank."
            )
        # These bring NumPy, which an engine without adapters never needs.
        from modelkiln.engine.lora.fitting import fit
        from modelkiln.engine.lora.layout import pack_adapter
        from modelkiln.engine.lora.peft import read_adapter
        from modelkiln.engine.lora.targets import MISFITS, find_targets

        try:
            targets = find_targets(self._plan, self._folds)
        except MISFITS as error:
            raise DamagedFileError(
                f"{self._folder / FOLDS} and {PLAN} do not fit one another ({error}). Build the "
                "engine again."
            ) from error
        found = read_adapter(Path(path))
        updates = fit(found, targets, weights, self._plan.limits.max_lora_rank)
        # Not refused: a renamed copy of a model has another id, and sharing one may be meant.
        if self._hub_id and (other := found.config.trained_on_another(self._hub_id)):
            progress.warn(
                f"{path} was trained on {other}, and this engine is {self._hub_id}. The shapes "
                "fit, but its answers may be poor."
            )
        try:
            number = session.add_adapter(pack_adapter(self._plan.ops, updates))
        except _native.Failure as failure:  # from a device, which takes a copy
            status, message = failure.args
            if status == abi.NO_MEMORY:
                raise LimitError(f"Cannot load {path}: {message}. Unload an adapter.") from None
            raise RunnerError(f"Cannot load {path}: {message}.") from None
        adapter = Adapter(name, number, next(self._versions))
        weakref.finalize(adapter, _forget, weakref.ref(session), number)
        self._named[name] = adapter

    def unload(self, name: str) -> None:
        self._named.pop(self.get(name).name, None)

    def get(self, name: str) -> Adapter:
        self._opened()
        adapter = self._named.get(name) if isinstance(name, str) else None
        if adapter is None:
            loaded = ", ".join(map(repr, self.names)) or "none"
            raise InputError(f"No adapter called {name!r} is loaded. Loaded: {loaded}.")
        return adapter

    def close(self) -> None:
        self._open = None
        self._named.clear()

    def _opened(self) -> tuple[_native.Session, memoryview]:
        if (opened := self._open) is None:
            raise engine_closed()
        return opened


def _hub_id(folder: Path) -> str | None:
    source = Manifest.read(folder, "engine").source
    while isinstance(origin := source.get("origin"), dict):
        source = origin
    return name if isinstance(name := source.get("hub_id"), str) else None


def _forget(session: "weakref.ref[_native.Session]", number: int) -> None:
    if (alive := session()) is not None:
        alive.drop_adapter(number)
