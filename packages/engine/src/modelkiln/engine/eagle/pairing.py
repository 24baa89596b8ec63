"""What a draft needs of its base: the states that it reads, and sizes that agree."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from modelkiln.contract.errors import DamagedFileError, InputError, UnsupportedError
from modelkiln.engine.limits import DEFAULT_TREE_SIZE, Limits
from modelkiln.engine.plan import DRAFT_FOLDER, PLAN, Op, Plan

TOKEN_IDS = "token_ids.bin"  # little-endian int32: the base's id for each of the draft's tokens
BRANCHES = 10  # the likeliest tokens that a row of the draft gives

_REMEDY = "Use the draft that was trained for this model; a new pair needs a new engine folder."


@dataclass(frozen=True)
class Needs:
    """A row of the draft brings an embedding, the base's three states, and the draft's own one."""

    hidden_size: int
    base_hidden_size: int
    base_vocab_size: int
    base_layers: list[int] | None  # None for the usual ones

    @classmethod
    def of(cls, options: Mapping[str, Any], folder: Path) -> "Needs":
        """From the draft's options in a manifest."""
        match options.get("needs"):
            case {
                "hidden_size": int(hidden),
                "base_hidden_size": int(base),
                "base_vocab_size": int(vocab),
                "base_layers": None | [int(), int(), int()] as layers,
            }:
                return cls(hidden, base, vocab, layers and list(layers))
        raise DamagedFileError(f"The manifest of {folder} misdescribes its draft. Build it again.")

    def layers(self, count: int) -> list[int]:
        usual = [min(max(layer, 0), count - 1) for layer in (2, count // 2, count - 3)]
        layers = self.base_layers or usual
        if not 0 <= min(layers) <= max(layers) < count:
            raise InputError(
                f"The draft reads the inputs of layers {layers}, but the base's layers are 0 to "
                f"{count - 1}. Export the draft with other --eagle-layers, or use another draft."
            )
        return layers


def layer_starts(ops: tuple[Op, ...] | list[Op]) -> list[int]:
    """For each layer, the operation that reads its input: the linear that leads to attention."""
    starts, linear = [], -1
    for index, op in enumerate(ops):
        if op.kind == "linear":
            linear = index
        elif op.kind == "attention":
            starts.append(linear)
    return starts


def tapped(plan: Plan, needs: Needs) -> tuple[Plan, list[int]]:
    """The plan with taps, and for each state that the draft reads, which of the taps it is."""
    starts = layer_starts(plan.ops)
    layers = needs.layers(len(starts))
    ops = list(plan.ops)
    for layer in sorted(layers, reverse=True):
        ops.insert(starts[layer], Op("tap", a=plan.ops[starts[layer]].a))
    ranked = sorted(range(len(layers)), key=layers.__getitem__)
    return replace(plan, ops=tuple(ops)), [ranked.index(place) for place in range(len(layers))]


def embedding_of(plan: Plan) -> Op:
    found = next((op for op in plan.ops if op.kind == "embed"), None)
    if found is None:
        raise UnsupportedError("The base has no embedding table for a draft to share.")
    return found


def table_lookup(base: Plan) -> Plan:
    """A plan of one operation, which reads the embedding table where it lies in the base."""
    embed = replace(embedding_of(base), scale=1.0)
    assert embed.out is not None
    return replace(base, ops=(embed,), logits=embed.out)


def check_pair(folder: Path, draft_options: Mapping[str, Any]) -> None:
    needs = Needs.of(draft_options, folder)
    check_fit(Plan.read(folder / PLAN), Plan.read(folder / DRAFT_FOLDER / PLAN), needs)


def check_fit(base: Plan, draft: Plan, needs: Needs) -> None:
    table = embedding_of(base).weight
    assert table is not None
    for name, wanted, found in (
        ("hidden size", needs.base_hidden_size, table.columns),
        ("embedding size", needs.hidden_size, table.columns),
        ("vocabulary", needs.base_vocab_size, base.logits.width),
    ):
        if wanted != found:
            raise InputError(
                f"The draft is for a base whose {name} is {wanted:,}, and this base's is "
                f"{found:,}. {_REMEDY}"
            )
    needs.layers(len(layer_starts(base.ops)))
    check_limits(base.limits, draft.limits)


def check_limits(base: Limits, draft: Limits) -> None:
    for name in ("max_batch_size", "max_kv_cache_capacity"):
        if (has := getattr(draft, name)) < (needed := getattr(base, name)):
            raise InputError(
                f"The draft's {name} is {has:,}, and the base's is {needed:,}. Build the draft "
                f"with --{name.replace('_', '-')} {needed}."
            )
    for name, role, owner, other in (
        ("max_verify_tree_size", "base", base, draft),
        ("max_draft_tree_size", "draft", draft, base),
    ):
        used, given = getattr(owner, name), getattr(other, name)
        if given not in (used, DEFAULT_TREE_SIZE):
            raise InputError(
                f"{name} is the {role}'s to set, where it is {used}, but the other model was "
                f"given {given}. Give it to the {role}'s build."
            )
