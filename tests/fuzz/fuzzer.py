"""Fuzz each parser with atheris, guided by the coverage of modelkiln's own Python code."""

import argparse
import logging
import os
import resource
import sys
import tempfile
import time
import warnings
import zlib
from multiprocessing import get_context
from pathlib import Path

import atheris

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "packages/engine/tests"))
REPORT_EVERY = 60  # CPU seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help="by default, all of fuzz_targets.py")
    parser.add_argument("--seconds", type=float, default=600, help="of CPU time, for each target")
    parser.add_argument("--replay", type=Path, help="a failure's file, to give one target again")
    parser.add_argument("--failures", type=Path, default=ROOT / "build/fuzz", help="go here")
    arguments = parser.parse_args()
    logging.disable()
    warnings.simplefilter("ignore")
    with _instrumented():
        from fuzz_targets import TARGETS

    if unknown := [name for name in arguments.targets if name not in TARGETS]:
        parser.error(f"There is no target {unknown[0]!r}. Choose from: {', '.join(TARGETS)}.")
    if arguments.replay and len(arguments.targets) != 1:
        parser.error("--replay needs one target.")
    arguments.failures.mkdir(parents=True, exist_ok=True)
    failed = [name for name in arguments.targets or TARGETS if not passes(name, arguments)]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


def _instrumented():
    return atheris.instrument_imports(include=["modelkiln"], enable_loader_override=False)


def passes(name, arguments):
    """In a process of its own, as libFuzzer never returns. A fork keeps the instrumented code."""
    with tempfile.TemporaryDirectory(prefix="fuzz-") as work:
        process = get_context("fork").Process(target=fuzz, args=(name, Path(work), arguments))
        process.start()
        process.join()
    return process.exitcode == 0


def fuzz(name, work, arguments):
    from fuzz_trials import Hang, Trial

    with _instrumented():
        trial = Trial(name, work)  # its first read brings the late imports
    if arguments.replay:
        print(f"{name}: {'refused' if trial.refuses(arguments.replay.read_bytes()) else 'read'}")
        return
    corpus = work / "corpus"
    corpus.mkdir()
    (corpus / "sample").write_bytes(trial.sample)
    start, runs, refused, reported = time.process_time(), 0, 0, 0

    def mutate(data, most, seed):
        # Damage piles up in the corpus, and the first fault hides the others: often start afresh.
        data = data if seed % 2 else trial.sample
        return atheris.Mutate(data, most) if seed % 3 == 0 else trial.damage(data, seed)[:most]

    def run(data):
        nonlocal runs, refused, reported
        try:
            runs, refused = runs + 1, refused + trial.refuses(data)
        except (Exception, Hang):  # libFuzzer itself keeps the input only after a signal
            (kept := arguments.failures / f"{name}-crash-{zlib.crc32(data):08x}").write_bytes(data)
            print(f"{name}: FAILED on {kept}", flush=True)
            raise
        seconds = time.process_time() - start
        if (done := seconds >= arguments.seconds) or seconds >= reported + REPORT_EVERY:
            reported = seconds
            counts = f"{runs:,} executions ({refused:,} refused) in {seconds:.0f} CPU seconds"
            print(f"{name}: {'clean after ' * done}{counts}", flush=True)
        if done:
            os._exit(0)  # libFuzzer counts any other exit as a crash, and has no limit on CPU time

    flags = [f"-artifact_prefix={arguments.failures}/{name}-", "-verbosity=0", "-print_funcs=0"]
    flags += [f"-max_len={2 * len(trial.sample) + 4096}", "-len_control=0", "-rss_limit_mb=4096"]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    atheris.Setup([sys.argv[0], str(corpus), *flags], run, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
