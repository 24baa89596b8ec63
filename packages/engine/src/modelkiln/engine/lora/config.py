"""PEFT's `adapter_config.json`. A setting that changes the result is honoured or refused."""

import math
import re
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from modelkiln.contract.errors import DamagedFileError, LimitError, UnsupportedError
from modelkiln.contract.textfiles import read_json
from modelkiln.engine.lora.patterns import MAX_SECONDS, may_backtrack, too_slow

_READ = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("target_modules", "exclude_modules", "layers_to_transform"),
}
# These describe training or where the adapter came from, or show in the tensors themselves.
_HARMLESS = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "layers_pattern", "ensure_weight_tying", "eva_config"),
    *("megatron_core", "qalora_group_size", "runtime_config"),
}
# Any other setting must be off, or have one of these values. Other ways to start, such as PiSSA
# and LoftQ, change the base model's weights too.
_ALLOWED: dict[str, tuple[object, ...]] = {
    "bias": ("none",),
    "task_type": ("CAUSAL_LM",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_LAYER = re.compile(r"\.(\d+)\.")
_AT_THE_END = r"(.*\.)?({})"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Config:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._values = values = read_json(path)
        if values.get("peft_type") != "LORA":
            raise UnsupportedError(
                f"{path} has peft_type {values.get('peft_type')!r}, but only LORA can be loaded."
            )
        for name, value in values.items():
            if value and name not in _READ | _HARMLESS and value not in _ALLOWED.get(name, ()):
                raise UnsupportedError(
                    f"{path} sets {name} to {value!r}, which an engine cannot apply. Merge the "
                    "adapter into its model with PEFT's merge_and_unload, and export that."
                )
        self.dora, self._rslora = self._flag("use_dora"), self._flag("use_rslora")
        self._compile = cache(re.compile)  # re keeps 512, and each module may have a pattern

    def check_patterns(self, modules: Collection[str]) -> None:
        """Call this before asking about `modules`."""
        for key in ("target_modules", "exclude_modules", "rank_pattern", "alpha_pattern"):
            risky: list[str] = []
            match self._values.get(key):
                case str(given) if may_backtrack(given):
                    risky = [given]
                case dict(each):
                    risky = [_AT_THE_END.format(one) for one in each if may_backtrack(one)]
            if risky and too_slow(risky, modules):
                raise LimitError(
                    f"In {self.path}, {key} takes over {MAX_SECONDS} seconds to match, the limit. "
                    "Simplify its regular expression."
                )

    def trained_on_another(self, hub_id: str) -> str | None:
        """The Hub id of its base model, unless that is `hub_id` or another owner's copy of it."""
        base = self._values.get("base_model_name_or_path")
        if not isinstance(base, str) or not _HUB_ID.fullmatch(base):
            return None
        same = base.rpartition("/")[2].lower() == hub_id.rpartition("/")[2].lower()
        return None if same else base

    def rank(self, module: str) -> int:
        rank = self._for(module, "r", "rank_pattern")
        if type(rank) is not int or rank < 1:
            raise self._invalid(f"the rank of {module}", rank, "a whole number from 1")
        return rank

    def scale(self, module: str) -> float:
        alpha, rank = self._for(module, "lora_alpha", "alpha_pattern"), self.rank(module)
        if type(alpha) not in (int, float) or not abs(alpha) < 1e30:
            raise self._invalid(f"the alpha of {module}", alpha, "a number")
        return float(alpha) / (math.sqrt(rank) if self._rslora else rank)

    def targets(self, module: str) -> bool:
        """Whether PEFT would look for tensors for this module."""
        if self._names("exclude_modules", module) or not self._names("target_modules", module):
            return False
        layers, layer = self._values.get("layers_to_transform"), _LAYER.search(module)
        given = self._values["target_modules"]
        if layers is None or layers == [] or (isinstance(given, list) and module in given):
            return True
        return layer is not None and int(layer[1]) in (
            layers if isinstance(layers, list) else [layers]
        )

    def passes_over(self, module: str) -> bool:
        """Whether PEFT would leave this module's tensors unused."""
        given = self._values.get("target_modules")
        # "all-linear", or no names at all, is a choice that PEFT makes from the model.
        return bool(given) and given != "all-linear" and not self.targets(module)

    def _names(self, key: str, module: str) -> bool:
        given = self._values.get(key) or []
        if isinstance(given, str):
            return self._matches(key, given, module)
        if not isinstance(given, list):
            raise self._invalid(key, given, "a list of names or a regular expression")
        return any(f".{module}".endswith(f".{name}") for name in given)

    def _for(self, module: str, key: str, pattern_key: str) -> Any:
        """The value of the first pattern that matches the end of the module's name, as in PEFT."""
        patterns = self._values.get(pattern_key) or {}
        if not isinstance(patterns, Mapping):
            raise self._invalid(pattern_key, patterns, "an object")
        for pattern, value in patterns.items():
            if self._matches(pattern_key, _AT_THE_END.format(pattern), module):
                return value
        return self._values.get(key, 8)  # PEFT's default for both

    def _matches(self, key: str, pattern: str, module: str) -> bool:
        try:
            return self._compile(pattern).fullmatch(module) is not None
        except (re.error, OverflowError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise DamagedFileError(
                f"In {self.path}, {key} has a bad regular expression: {reason}."
            ) from None

    def _flag(self, key: str) -> bool:
        if (value := self._values.get(key)) is not None and not isinstance(value, bool):
            raise self._invalid(key, value, "true or false")
        return bool(value)

    def _invalid(self, what: str, value: object, wanted: str) -> DamagedFileError:
        return DamagedFileError(f"In {self.path}, {what} must be {wanted}, not {value!r}.")
