"""python -m benchmarks [OPTIONS] | report FILE... | merge FILE... --output FILE"""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import machine, results, schedule
from benchmarks.files import Files
from benchmarks.method import MODELS, PEERS, ROUNDS, SECTIONS
from benchmarks.processes import BenchmarkError, say
from benchmarks.report import markdown
from benchmarks.run import Run
from benchmarks.sections.speed import check_long_rounds

_WORK_DIR = Path("build/bench")


def main(arguments: Sequence[str]) -> int:
    commands = {"report": _report, "merge": _merge}
    try:
        if arguments and arguments[0] in commands:
            commands[arguments[0]](arguments[1:])
        else:
            _measure(arguments)
    except BenchmarkError as error:
        say(f"error: {error}")
        return 2
    return 0


def _measure(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="Measure modelkiln beside its peers, save the results and print their tables.",
        epilog="Example: python -m benchmarks --models 135M --only short. "
        "See also: python -m benchmarks report --help, python -m benchmarks merge --help.",
    )
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, help="sizes of SmolLM2 (default: all)")
    add("--only", nargs="+", choices=SECTIONS, help="sections (default: all)")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all; bare: none")
    add("--rounds", type=int, default=ROUNDS, help="default: %(default)s")
    add("--runners", nargs="*", metavar="NAME", help="also time these in `short`; bare: every tier")
    add("--text", type=Path, metavar="FILE", help="what `quality` scores: 4,096 tokens or more")
    add("--output", type=Path, metavar="FILE", help="default: results.json in the work folder")
    add("--work-dir", type=Path, default=_WORK_DIR, help="for model files (default: %(default)s)")
    add("--rebuild", action="store_true", help="remake our engines, though our code is unchanged")
    add("--prepare", action="store_true", help="make the model files, and measure nothing")
    options = parser.parse_args(arguments)

    if os.environ.get("MODELKILN_RUNNER"):
        raise BenchmarkError("Unset MODELKILN_RUNNER: use --runners to time another tier.")
    if options.rounds < 1:
        raise BenchmarkError(f"--rounds must be at least 1, not {options.rounds}.")
    if options.text and not options.text.is_file():
        raise BenchmarkError(f"--text {options.text} is not a file.")
    plan = schedule.plan(options.only, options.models, options.text)
    if "long" in plan:
        check_long_rounds(options.rounds)
    if options.runners is not None and "short" not in plan:
        raise BenchmarkError("--runners is for the `short` section, which --only leaves out.")
    runners = [] if options.runners is None else _runners(options.runners)
    output = options.output or options.work_dir / "results.json"
    # An earlier file keeps the blocks that this run does not measure again.
    earlier = [results.load(output)] if output.exists() else []
    found = results.merge([results.Results(machine=machine.describe()), *earlier])

    peers = [peer for peer in PEERS if peer in options.peers]
    files = Files(options.work_dir, options.rebuild)
    run = Run(files, plan, peers, options.rounds, runners, options.text)
    schedule.prepare(run)
    if not options.prepare:
        machine.confine()
        schedule.measure(run, found, output)
        print(markdown(found), end="")
        say(f"The results are in {output}.")


def _runners(names: Sequence[str]) -> list[str]:
    from modelkiln.engine.runners import available

    usable = [name for name in available() if name.startswith("cpu")]
    if unknown := [name for name in names if name not in usable]:
        raise BenchmarkError(f"This machine runs {', '.join(usable)}, not {', '.join(unknown)}.")
    return list(dict.fromkeys(names)) or usable[1:]  # the best is timed in any case


def _report(arguments: Sequence[str]) -> None:
    parser = _file_parser("report", "Print the results as Markdown.")
    parser.epilog = "Example: python -m benchmarks report build/bench/results.json"
    parser.add_argument("--plot", type=Path, metavar="FILE.svg", help="also draw the speeds")
    options = parser.parse_args(arguments)
    if options.plot and options.plot.suffix != ".svg":
        raise BenchmarkError(f"--plot writes SVG, so name it {options.plot.with_suffix('.svg')}.")
    merged = results.merge([results.load(path) for path in options.files])
    if options.plot:
        from benchmarks.plot import draw

        draw(merged, options.plot)
    print(markdown(merged), end="")


def _merge(arguments: Sequence[str]) -> None:
    parser = _file_parser("merge", "Write several results files as one.")
    parser.epilog = "Example: python -m benchmarks merge old.json new.json --output both.json"
    parser.add_argument("--output", type=Path, required=True, metavar="FILE")
    options = parser.parse_args(arguments)
    if options.output.exists():
        results.load(options.output)  # nothing but a results file is replaced
    results.merge([results.load(path) for path in options.files]).save(options.output)


def _file_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m benchmarks {command}", description=description)
    order = "results of one machine; for a section and model, the last file that has them counts"
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help=order)
    return parser


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
