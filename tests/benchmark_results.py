"""Results of the benchmark, made up."""

from benchmarks.method import (
    GENAI,
    LLAMA,
    LLAMA_IQ4,
    OPENVINO,
    OURS,
    PEERS,
)
from benchmarks.results import Block, Machine, Results

MACHINE = Machine(
    cpu="Test CPU",
    cpus=2,
    memory_bytes=8 << 30,
    features=["avx2"],
    huge_pages="madvise",
    system="Linux x86_64",
    python="3.11.0",
)


def block(section, model, samples, **facts):
    return Block(section=section, model=model, started="then", samples=samples, facts=facts)


def holding(*blocks, machine=MACHINE):
    found = Results(machine=machine)
    for each in blocks:
        found.put(each)
    return found


def short(decode=200.0, prefill=420.0, peers=PEERS, model="135M"):
    """The limits allow 250 tokens/s of decode and 1,000 of prefill."""
    theirs = {
        LLAMA: {"decode": [80, 100, 500], "prefill": [200, 200, 200]},
        GENAI: {"decode": [110, 110, 1], "prefill": [150, 150, 150]},
        OPENVINO: {"decode": [40, 40, 40], "prefill": [300, 300, 300]},
    }
    ours = {
        "decode": [1, decode, 9999],
        "prefill": [prefill] * 3,
        "read_bytes_per_s": [25e9] * 3,
        "int8_macs_per_s": [100e9] * 3,
    }
    samples = {OURS: ours} | {peer: theirs[peer] for peer in peers}
    return block("short", model, samples, decode_bytes=100e6, prefill_macs=100e6)


def long(decode, prefill):
    theirs = {peer: {"decode": [10 * n], "prefill": [100 / n]} for n, peer in enumerate(PEERS, 1)}
    return block("long", "135M", {OURS: {"decode": [decode], "prefill": [prefill]}} | theirs)


def batch(together, prefill, decode):
    samples = {"together": [together], "prefill": [prefill], "decode": [decode]}
    return block("batch", "1.7B", {OURS: samples})


def overhead(outside):
    return block("overhead", "135M", {OURS: {"step_s": [1.0], "outside_s": [outside]}})


def memory(resident):
    facts = {"weight_bytes": 90e6, "cached_tokens": 500, "cache_bytes_per_token": 20_000}
    return block("memory", "135M", {OURS: {"peak_rss_bytes": [resident]}}, **facts)


def startup(seconds):
    return block("startup", "135M", {OURS: {"seconds": [seconds]}, LLAMA: {"seconds": [0.5]}})


def convert(seconds=10, resident=1e9, disk=5e9):
    ours = {
        "seconds": [seconds] * 3,
        "peak_rss_bytes": [1, 1, resident],  # the worst round counts, not the median
        "peak_disk_bytes": [1, 1, disk],
    }
    theirs = {"seconds": [60], "peak_rss_bytes": [4e9], "peak_disk_bytes": [4e9]}
    return block("convert", "1.7B", {OURS: ours, LLAMA: theirs}, fp32_bytes=6.8e9)


def quality(kl, ours=OURS, size=90e6, model="135M"):
    def figures(kl, size=90e6):
        return {"kl": [kl], "top1": [0.8], "weight_bytes": [size], "file_bytes": [size]}

    others = {OURS: figures(0.1), LLAMA: figures(0.25), LLAMA_IQ4: figures(0.07, 91e6)}
    return block("quality", model, others | {ours: figures(kl, size)})


def everything():
    rest = [batch(85, 100, 50), overhead(0.02), memory(2e8), startup(0.4), convert(), quality(0.1)]
    return holding(short(model="360M"), short(decode=165), long(45, 120), *rest)
