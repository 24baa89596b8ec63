"""A GPU runner against PyTorch on the same device, in interleaved rounds.

python -m benchmarks.gpu HuggingFaceTB/SmolLM2-1.7B-Instruct --runner cuda

The peer is transformers in fp16, eager, and with a static cache under torch.compile. Both sides
are timed by whole calls that return tokens. Prefill is a call for one token. Decode is a long
answer less a call for one token, so that no side's set-up counts against it.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import decoding, method
from modelkiln.engine import Engine, build
from modelkiln.export import export
from modelkiln.export.checkpoint import locate
from modelkiln.quantize import quantize

# From prompts of one length, and the tokens to add to each, to those tokens.
Generate = Callable[[list[list[int]], int], list[list[int]]]

_TORCH_DEVICES = {"cuda": "cuda", "rocm": "cuda", "oneapi": "xpu"}
_WARM_UPS = 2  # torch.compile records its CUDA graphs in the second
_ORDINARY_TOKENS = range(3, 256)


def main(arguments: Sequence[str] | None = None) -> None:
    options = _arguments().parse_args(arguments)
    checkpoint = locate(options.model, prefer_cached=True).folder
    device = options.torch_device or _TORCH_DEVICES[options.runner]
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        peers = dict(_peers(checkpoint, device, options))
        ours = {
            f"modelkiln {engine.mode}": stack.enter_context(engine)
            for engine in _engines(checkpoint, work, options)
        }
        _describe(next(iter(ours.values())), device)
        rates = _rates({name: partial(_ours, one) for name, one in ours.items()} | peers, options)
    cases = list(next(iter(rates.values())))
    best = {case: max(peers, key=lambda x: statistics.median(rates[x][case])) for case in cases}
    print("Tokens a second, and the ratio to PyTorch's best in that column.\n")
    print(f"| | {' | '.join(cases)} |\n| --- |{' --- |' * len(cases)}")
    for name, found in rates.items():
        cells = (
            f"{statistics.median(found[case]):,.0f} "
            f"({decoding.ratio(found[case], rates[best[case]][case]):.2f})"
            for case in cases
        )
        print(f"| {name} | {' | '.join(cells)} |")


def _arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.epilog = (
        "Example: python -m benchmarks.gpu HuggingFaceTB/SmolLM2-1.7B-Instruct --runner cuda"
    )
    add = parser.add_argument
    add("model", help="a Hub id or a checkpoint's folder")
    add("--runner", choices=list(_TORCH_DEVICES), required=True)
    add("--torch-device", help="default: the runner's kind; cpu goes with SYCL's CPU device")
    add("--modes", nargs="+", default=["fp16", "q4"], metavar="MODE")
    add("--prefill", type=int, default=method.PREFILL, help="tokens of the long prompt")
    add("--tokens", type=int, default=4 * method.DECODE, help="to decode in a round")
    add("--batches", type=int, nargs="+", default=[1, 16], metavar="N", help="sequences in decode")
    add("--rounds", type=int, default=method.ROUNDS)
    add("--eager", action="store_true", help="leave out torch.compile")
    return parser


def _engines(checkpoint: Path, work: Path, options: argparse.Namespace) -> Iterator[Engine]:
    bundle = export(checkpoint, work / "bundle")
    longest = max(options.prefill, method.SHORT_PROMPT + options.tokens) + 2
    for mode in options.modes:
        folder = build(
            quantize(bundle, work / mode, mode).path,
            work / f"engine-{mode}",
            mode=mode,
            backend="native",
            max_input_len=longest,
            max_kv_cache_capacity=longest,
            max_batch_size=max(options.batches),
        )
        yield Engine.load(folder, runner=options.runner, prefix_cache=False)


def _ours(engine: Engine, prompts: list[list[int]], tokens: int) -> list[list[int]]:
    streams = [engine.stream(prompt, max_tokens=tokens, ignore_eos=True) for prompt in prompts]
    return [[token for piece in stream for token in piece.token_ids] for stream in streams]


def _peers(
    checkpoint: Path, device: str, options: argparse.Namespace
) -> Iterator[tuple[str, Generate]]:
    import torch
    import transformers

    def generate(
        model: Any, cache: str | None, prompts: list[list[int]], tokens: int
    ) -> list[list[int]]:
        ids = torch.tensor(prompts, device=device)
        settings = {"max_new_tokens": tokens, "do_sample": False, "cache_implementation": cache}
        whole = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
        return list(whole[:, ids.shape[1] :].tolist())  # which waits for the device

    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float16)
    model.to(device).generation_config.eos_token_id = None
    yield "PyTorch fp16, eager", partial(generate, model, None)
    if not options.eager:  # on a GPU, transformers compiles decoding with a static cache
        yield "PyTorch fp16, compiled", partial(generate, model, "static")


def _describe(engine: Engine, device: str) -> None:
    import torch

    ours = engine._library.device()
    assert ours is not None
    kind = torch.device(device).type
    theirs = "the CPU" if kind == "cpu" else getattr(torch, kind).get_device_name(device)
    print(f"{engine.runner} on {ours.name}, driver {ours.driver}")
    print(f"PyTorch {torch.__version__} on {theirs}\n")


def _rates(
    sides: dict[str, Generate], options: argparse.Namespace
) -> dict[str, dict[str, list[float]]]:
    """For each side and case, tokens a second in each round."""

    def seconds(side: Generate, batch: int, length: int, tokens: int) -> float:
        prompts = [random.choices(_ORDINARY_TOKENS, k=length) for _ in range(batch)]
        start = time.perf_counter()
        answers = side(prompts, tokens)
        taken = time.perf_counter() - start
        if [len(answer) for answer in answers] != [tokens] * batch:
            raise SystemExit(f"An answer does not have the {tokens} tokens that were asked for.")
        return taken

    def prefill(side: Generate) -> float:
        return int(options.prefill) / seconds(side, 1, options.prefill, 1)

    def decode(batch: int, side: Generate) -> float:
        whole, start = (
            seconds(side, batch, method.SHORT_PROMPT, n + 1) for n in (options.tokens, 0)
        )
        return batch * int(options.tokens) / (whole - start)

    # Prefill comes last, as transformers would keep its longer static cache for decoding.
    cases: dict[str, Callable[[Generate], float]] = {
        **{f"decode, batch of {batch}": partial(decode, batch) for batch in options.batches},
        f"prefill of {options.prefill}": prefill,
    }
    rates: dict[str, dict[str, list[float]]] = {name: {} for name in sides}
    # A case at a time, since a static cache of another shape is compiled anew.
    for case, rate in cases.items():
        for turn in range(_WARM_UPS + options.rounds):
            for name in random.sample(list(sides), len(sides)):
                found = rate(sides[name])
                rates[name].setdefault(case, []).extend([found] * (turn >= _WARM_UPS))
    return rates


if __name__ == "__main__":
    main()
