"""Results as Markdown."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from benchmarks.method import DECODE, LONG, OURS, PREFILL, QUIET, SEQUENCES, SHORT_PROMPT, THREADS
from benchmarks.results import Block, Results
from benchmarks.targets import Check, cache_bytes, judge

_ABSENT = "-"
_MOST_DIGITS = 6

# Section, measure and title of each comparison of speeds.
SPEEDS = (
    ("short", "decode", f"Decode, {DECODE} tokens after {SHORT_PROMPT}"),
    ("short", "prefill", f"Prefill, {PREFILL} tokens"),
    ("long", "decode", f"Decode after {LONG:,} tokens"),
    ("long", "prefill", f"Prefill, {LONG:,} tokens"),
)

Column = Callable[[Block, str], str]


def _median(measure: str, unit: float = 1.0, digits: int = 1) -> Column:
    return lambda block, engine: f"{block.median(engine, measure) / unit:,.{digits}f}"


def _if_measured(measure: str, unit: float) -> Column:
    column = _median(measure, unit)
    return lambda block, name: column(block, name) if block.rounds(name, measure) else _ABSENT


def _most_mb(measure: str) -> Column:
    return lambda block, engine: f"{max(block.rounds(engine, measure)) / 1e6:,.0f}"


def _fact(name: str) -> Column:
    return lambda block, _: f"{block.facts[name] / 1e6:,.0f}"


# Section, title and columns of the tables that have a row for each model and engine.
_DETAILS: tuple[tuple[str, str, dict[str, Column]], ...] = (
    (
        "short",
        "Limits of the machine",
        {
            "read limit, GB/s": _median("read_bytes_per_s", 1e9),
            "read in a decode step, MB": _fact("decode_bytes"),
            "int8 peak, G multiply-adds/s": _median("int8_macs_per_s", 1e9),
            "M multiply-adds in a prefill token": _fact("prefill_macs"),
        },
    ),
    (
        "batch",
        "Batching, tokens/s",
        {
            f"{SEQUENCES} sequences, in all": _median("together"),
            "one sequence": _median("decode"),
            "prefill": _median("prefill"),
        },
    ),
    (
        "overhead",
        "Python, top-p and detokenizing",
        {"step, ms": _median("step_s", 1e-3, 3), "their part, ms": _median("outside_s", 1e-3, 3)},
    ),
    (
        "memory",
        f"Memory after {PREFILL + DECODE} tokens, MB",
        {
            "peak resident": _most_mb("peak_rss_bytes"),
            "weights": _fact("weight_bytes"),
            "cache in use": lambda block, _: f"{cache_bytes(block) / 1e6:,.0f}",
        },
    ),
    ("startup", "Process start to first token", {"seconds": _median("seconds", digits=3)}),
    (
        "convert",
        "Checkpoint to engine",
        {
            "seconds": _median("seconds"),
            "peak resident, MB": _most_mb("peak_rss_bytes"),
            "peak on disk, MB": _most_mb("peak_disk_bytes"),
        },
    ),
    (
        "quality",
        "Quality against fp32",
        {
            "KL divergence": _median("kl", digits=4),
            "same top token, %": _median("top1", 0.01),
            "weights, MB": _median("weight_bytes", 1e6),
            "file, MB": _if_measured("file_bytes", 1e6),
        },
    ),
)


def markdown(results: Results) -> str:
    parts = [_targets(results), *_speeds(results), *_details(results), _conditions(results)]
    return "\n\n".join(parts) + "\n"


def engines_with(blocks: Sequence[Block], measure: str) -> list[str]:
    names = (name for block in blocks for name in block.samples if block.rounds(name, measure))
    return list(dict.fromkeys(names))


def _targets(results: Results) -> str:
    rows = []
    for target in judge(results):
        checks = [check for check in target.checks if check]
        reached = "; ".join(f"{_reached(check)} {check.against}" for check in checks)
        wanted = " or ".join(f"{check.relation} {_ratio(check, check.bound)}" for check in checks)
        verdict = "**missed**" if target.verdict == "missed" else target.verdict
        rows.append([target.measure, target.model, reached or _ABSENT, wanted or _ABSENT, verdict])
    table = _table("Targets", ["measure", "model", "reached", "target", "result"], rows)
    disturbed = ", ".join(
        f"{block.section} on {block.model} ({block.disturbance:.0%})"
        for block in results.blocks
        if block.disturbance > QUIET and block.section not in ("memory", "quality")
    )
    warning = f"\n\n**Measure again:** other programs took part of the CPUs during {disturbed}."
    return table + warning if disturbed else table


def _reached(check: Check) -> str:
    """With as many digits as it takes for rounding not to turn a miss into a hit, or back."""
    digits = 3 if check.percent else 2
    while digits < _MOST_DIGITS:
        if replace(check, value=round(check.value, digits)).holds == check.holds:
            break
        digits += 1
    return f"{check.value:.{digits - 2}%} of" if check.percent else f"{check.value:.{digits}f}x"


def _ratio(check: Check, value: float) -> str:
    return f"{value:.0%}" if check.percent else f"{value:.1f}x"


def _speeds(results: Results) -> Iterator[str]:
    for section, measure, title in SPEEDS:
        if blocks := [block for block in results.section(section) if block.rounds(OURS, measure)]:
            rows = [
                [engine, *(_speed(block, engine, measure) for block in blocks)]
                for engine in engines_with(blocks, measure)
            ]
            head = ["tokens/s: median (range)", *(block.model for block in blocks)]
            yield _table(title, head, rows)


def _speed(block: Block, engine: str, measure: str) -> str:
    if not (rounds := block.rounds(engine, measure)):
        return _ABSENT
    if len(rounds) == 1:
        return f"{rounds[0]:.1f}"
    return f"{block.median(engine, measure):.1f} ({min(rounds):.1f} to {max(rounds):.1f})"


def _details(results: Results) -> Iterator[str]:
    for section, title, columns in _DETAILS:
        rows = [
            [block.model, engine, *(column(block, engine) for column in columns.values())]
            for block in results.section(section)
            for engine in ([OURS] if section == "short" else block.samples)
        ]
        if rows:
            yield _table(title, ["model", "engine", *columns], rows)


def _conditions(results: Results) -> str:
    machine = results.machine
    lines = [
        f"{machine.cpu}, {machine.cpus} CPUs with {', '.join(machine.features) or 'no extensions'}"
        f", {machine.memory_bytes / 2**30:.0f} GiB, huge pages `{machine.huge_pages}`",
        f"{machine.system}, Python {machine.python}, {THREADS} threads for every engine",
        *dict.fromkeys(text for block in results.blocks for text in block.engines.values()),
        *dict.fromkeys(f"Quality text: {block.note}" for block in results.section("quality")),
    ]
    runs: dict[tuple[str, int], dict[str, list[str]]] = {}
    for block in results.blocks:
        rounds = max(map(len, block.samples[OURS].values()))
        sections = runs.setdefault((block.started, rounds), {})
        sections.setdefault(block.section, []).append(block.model)
    for (started, rounds), sections in runs.items():
        listed = "; ".join(f"{name} on {', '.join(models)}" for name, models in sections.items())
        lines.append(f"Run of {started} UTC, {rounds} round{'s' * (rounds > 1)}: {listed}")
    return "### Conditions\n\n" + "\n".join(f"- {line}" for line in lines)


def _table(title: str, head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])
    return f"### {title}\n\n" + "\n".join(lines)
