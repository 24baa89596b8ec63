"""`modelkiln cache`."""

import json
from typing import Annotated

import typer

from modelkiln.contract import OutputError
from modelkiln.contract.cache import cache_root
from modelkiln.contract.command import Command
from modelkiln.contract.progress import printable


def cache(
    remove: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ENTRY",
            help="Remove an entry, those that match a * pattern, or a folder such as engines. "
            "May be repeated.",
        ),
    ] = None,
    clear: Annotated[
        bool, typer.Option("--clear", help="Remove every entry but the installed payloads.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the entries as JSON.")] = False,
) -> None:
    """Show the cache's place and its entries, or remove some.

    Example: modelkiln cache --remove 'engines/SmolLM2*'
    """
    from modelkiln.cli.cache.entries import INSTALLED, find_entries, remove_leftovers, select

    entries, removing, kept = find_entries(), bool(remove or clear), []
    if removing:
        named = select(entries, remove or [])
        entries = [one for one in entries if one in named or (clear and one.kind != INSTALLED)]
    sizes = {entry.name: entry.size() for entry in entries}
    if removing:
        remove_leftovers()
        for entry in entries:
            try:
                entry.remove()
            except OutputError as error:
                kept.append(str(error))
                del sizes[entry.name]
    _report(sizes, removing, as_json)
    if kept:
        raise OutputError(f"Some entries were kept. {' '.join(kept)}")


def _report(sizes: dict[str, int], removed: bool, as_json: bool) -> None:
    root, total = cache_root().absolute(), sum(sizes.values())
    if as_json:
        listed = [{"name": name, "bytes": size} for name, size in sizes.items()]
        key = "removed" if removed else "entries"
        print(json.dumps({"path": str(root), key: listed, "bytes": total}))
        return
    last = f"removed from {root}" if removed else f"in {root}"
    for name, size in [*sizes.items(), (last, total)]:
        print(printable(f"{size / 1e6:10,.1f} MB  {name}"))


COMMANDS: dict[str, Command] = {"cache": cache}
