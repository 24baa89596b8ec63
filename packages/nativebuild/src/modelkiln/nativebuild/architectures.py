"""The GPU architectures to build. A default list is cut aloud; a named one is kept or refused."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

from modelkiln.contract.errors import InputError, ToolError
from modelkiln.nativebuild.controls import ARCHITECTURE_SETTINGS, Choice
from modelkiln.nativebuild.toolkits import cuda, rocm
from modelkiln.nativebuild.toolkits.toolkit import Toolkit, numbers

Say = Callable[[str], None]
KernelLists = Sequence[Sequence[str]]  # each kernel's own list in build.toml, or an empty one


def for_cuda(toolkit: Toolkit, named: Choice, lists: KernelLists, say: Say) -> list[str]:
    compiler = cuda.describe(toolkit)
    if named:
        entries = [cuda.spelled(entry, named.setting) for entry in named.values]
        entries = cuda.expand(toolkit, entries, named.setting)
        _insist(cuda.refusals(toolkit, entries), compiler, named, "CUDACXX to another nvcc")
        return entries
    entries = sorted(cuda.expand(toolkit, _candidates(cuda.DEFAULTS, lists), ""), key=numbers)
    kept = _cut(entries, cuda.refusals(toolkit, entries), compiler, say)
    if not all(lists):
        kept = cuda.with_ptx(kept)
    _state("cuda", kept, lists, say)
    return kept


def for_rocm(toolkit: Toolkit, named: Choice, lists: KernelLists, say: Say) -> list[str]:
    compiler = rocm.describe(toolkit)
    if named:
        entries = [rocm.spelled(entry, named.setting) for entry in named.values]
        _insist(rocm.refusals(toolkit, entries), compiler, named, "ROCM_PATH to a newer ROCm")
        if clash := _first_clash(entries):
            raise InputError(
                f"{named.setting} has both {clash[0]} and {clash[1]}, which one library cannot "
                "hold. Give a feature for all of a processor's entries, or for none."
            )
        return entries
    entries = []
    for entry in _candidates(rocm.DEFAULTS, lists):
        entries += [] if _first_clash([*entries, entry]) else [entry]
    kept = _cut(entries, rocm.refusals(toolkit, entries), compiler, say)
    _state("rocm", kept, lists, say)
    return kept


def _candidates(defaults: Sequence[str], lists: KernelLists) -> list[str]:
    own = [entry for entries in lists for entry in entries]
    return list(dict.fromkeys([*own, *(() if all(lists) else defaults)]))


def _first_clash(targets: Sequence[str]) -> tuple[str, str] | None:
    def features(target: str) -> set[str]:
        return {feature[:-1] for feature in target.split(":")[1:]}

    first: dict[str, str] = {}
    for target in targets:
        other = first.setdefault(target.partition(":")[0], target)
        if features(other) != features(target):
            return other, target
    return None


def _insist(refused: dict[str, str], compiler: str, named: Choice, remedy: str) -> None:
    if refused:
        raise ToolError(
            f"{named.setting} names what {compiler} cannot build: {_reasons(refused)}. "
            f"Leave that out, or set {remedy}."
        )


def _cut(entries: Iterable[str], refused: dict[str, str], compiler: str, say: Say) -> list[str]:
    kept = [entry for entry in entries if entry not in refused]
    if not kept:
        raise ToolError(
            f"{compiler} can build none of the project's architectures: {_reasons(refused)}. "
            "Change cuda-capabilities or rocm-archs in build.toml, or use another toolkit."
        )
    if refused:
        say(f"Leaving out what {compiler} cannot build: {_reasons(refused)}.")
    return kept


def _state(backend: str, kept: Sequence[str], lists: KernelLists, say: Say) -> None:
    origin = "build.toml's" if all(lists) else "the default"
    flag = ARCHITECTURE_SETTINGS[backend][0]
    say(f"Building {backend} for {origin} {', '.join(kept)}. {flag} names others.")


def _reasons(refused: dict[str, str]) -> str:
    grouped = groupby(sorted(refused, key=refused.__getitem__), key=refused.__getitem__)
    return "; ".join(f"{', '.join(entries)} ({reason})" for reason, entries in grouped)
