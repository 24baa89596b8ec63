"""From the options `speculation` and `tree_size` to a drafter."""

import os
from pathlib import Path

from modelkiln.contract.errors import InputError, LimitError
from modelkiln.contract.manifest import MANIFEST, Manifest
from modelkiln.engine import _native
from modelkiln.engine.folders import DRAFT
from modelkiln.engine.plan import Plan
from modelkiln.engine.speculation.drafter import Drafter
from modelkiln.engine.speculation.trees import MAX_TREE_SIZE
from modelkiln.engine.text.tokenizer import Tokenizer

Speculation = str | os.PathLike[str] | Drafter | None
Choice = str | Path | Drafter | None  # "lookup", "eagle", a draft model's engine, or no speculation

NAMES = ("auto", "none", "lookup", "eagle")


def check_tree_size(tree_size: object, speculation: object) -> None:
    if tree_size is None:
        return
    if type(tree_size) is not int or not 2 <= tree_size <= MAX_TREE_SIZE:
        raise InputError(
            f"tree_size must be a whole number from 2 to {MAX_TREE_SIZE}, not {tree_size!r}. "
            "It counts the last token and the guesses after it."
        )
    if speculation in (None, "none"):
        raise InputError("tree_size is set, but speculation is off. Leave one of them out.")


def is_engine(folder: object) -> bool:
    if not isinstance(folder, str | os.PathLike) or not folder:
        return False
    found = os.path.isfile(Path(folder, MANIFEST))  # noqa: PTH113 - pathlib's raises on a long name
    return found and Manifest.read(Path(folder)).kind == "engine"


def check_speculation(speculation: object, tree_size: object) -> None:
    """What can be refused without an engine."""
    check_tree_size(tree_size, speculation)
    if not (
        isinstance(speculation, Drafter | None) or speculation in NAMES or is_engine(speculation)
    ):
        raise InputError(
            f"speculation must be {', '.join(NAMES)} or the folder of a smaller model's engine, "
            f"not {str(speculation)!r}. `modelkiln run` also takes a Hub id, checkpoint or bundle."
        )


def choose(
    folder: Path, manifest: Manifest, plan: Plan, speculation: Speculation, tree_size: int | None
) -> tuple[Choice, Plan]:
    """Also the plan to run, which for EAGLE taps hidden states."""
    if speculation == "auto":
        speculation = "eagle" if DRAFT in manifest.options else None
        if speculation is None and tree_size is not None:
            raise InputError(
                f"tree_size is set, but {folder} has no EAGLE draft. Set speculation to lookup, or "
                "to the folder of a smaller model's engine."
            )
    if speculation is None or speculation == "none":
        return None, plan
    if tree_size is not None and tree_size > plan.limits.max_verify_tree_size:
        raise LimitError(
            f"tree_size is {tree_size}, and this engine checks at most "
            f"{plan.limits.max_verify_tree_size} tokens a step. Lower it, or build the engine with "
            "a larger --max-verify-tree-size."
        )
    if speculation == "eagle" or (isinstance(speculation, Drafter) and speculation.wants_states):
        from modelkiln.engine.speculation.eagle import with_taps

        plan = with_taps(folder, manifest, plan)
    if isinstance(speculation, Drafter) or (isinstance(speculation, str) and speculation in NAMES):
        return speculation, plan
    return Path(speculation), plan


def open_drafter(
    choice: str | Path | Drafter,
    folder: Path,
    manifest: Manifest,
    plan: Plan,
    weights: memoryview,
    tokenizer: Tokenizer | None,
    runner: _native.Runner,
    threads: int,
) -> Drafter:
    if isinstance(choice, Drafter):
        return choice
    if isinstance(choice, Path):
        from modelkiln.engine.speculation.draft_model import DraftModel

        return DraftModel(choice, plan, tokenizer, runner, threads)
    if choice == "eagle":
        from modelkiln.engine.speculation.eagle import EagleDrafter

        return EagleDrafter(folder, manifest, plan, weights, runner, threads)
    from modelkiln.engine.speculation.lookup import PromptLookup

    return PromptLookup()
