"""CPU time and peak memory of each job, and of one ten times as large."""

import argparse
import os


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.growth", description=__doc__)
    parser.epilog = 'Example: python -m benchmarks.growth --only "graph slim" --scale 0.2'
    parser.add_argument("--only", nargs="+", metavar="JOB", help="default: all")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--rounds", type=int, default=3, help="of which the fastest counts")
    parser.add_argument(
        "--lines", action="store_true", help="count lines of Python, and name what outgrows the job"
    )
    options = parser.parse_args()
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
    from benchmarks.growth.cases import CASES  # which imports every stage
    from benchmarks.growth.report import report

    if unknown := [name for name in options.only or () if name not in CASES]:
        parser.error(f"there is no job {unknown[0]!r}. Choose from: {', '.join(CASES)}")
    report(options)


if __name__ == "__main__":
    main()
