"""`modelkiln doctor`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from modelkiln.contract.command import Command
from modelkiln.contract.progress import printable


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Show the CPU, toolkits, devices and runners, and why each is usable or not.

    Example: modelkiln doctor --json
    """
    from modelkiln.cli.doctor.findings import examine

    sections = examine()
    if as_json:
        print(json.dumps({key: list(map(asdict, found)) for key, found in sections.items()}))
        return
    width = max(len(finding.name) for found in sections.values() for finding in found)
    for title, found in sections.items():
        print(title)
        for finding in found:
            mark = "yes" if finding.usable else "no "
            print(printable(f"  {finding.name:<{width}}  {mark}  {finding.detail}"))


COMMANDS: dict[str, Command] = {"doctor": doctor}
