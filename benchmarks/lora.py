"""Decode speed with an adapter on every linear of each layer, against an engine that takes none."""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks import decoding
from modelkiln.engine import Engine, build
from modelkiln.engine.lora.peft import CONFIG, TENSORS
from modelkiln.engine.lora.targets import find_targets
from modelkiln.engine.plan import PLAN, Plan


def main() -> None:
    parser = decoding.arguments("lora", __doc__)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--mode", default="q4", help="the bundle's graph")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        plain = build(options.bundle, folder / "plain", mode=options.mode)
        built = build(
            options.bundle, folder / "lora", mode=options.mode, max_lora_rank=options.rank
        )
        values = _write_adapter(folder, Plan.read(built / PLAN), options.rank)
        with (
            Engine.load(plain, options.threads) as without,
            Engine.load(built, options.threads) as engine,
        ):
            start = time.perf_counter()
            engine.load_adapter("random", folder)
            seconds = time.perf_counter() - start
            engines = {
                "built without LoRA": decoding.plain(without),
                "an adapter loaded, none active": decoding.plain(engine),
                f"rank {options.rank} active": decoding.plain(engine, "random"),
            }
            rates = decoding.rates(engines, options)
    print(f"{options.mode} on {engine.runner}, {options.threads} threads")
    print(f"The adapter has {values / 1e6:.1f} million values, and loads in {seconds:.2f} s.\n")
    decoding.print_against_first("engine", rates)


def _write_adapter(folder: Path, plan: Plan, rank: int) -> int:
    """As PEFT's "all-linear", which leaves out the head. Returns the number of values."""
    random, tensors = np.random.default_rng(0), {}
    for module, parts in find_targets(plan, {"inputs": {}, "outputs": {}}).items():
        shapes = {"A": (rank, parts[0].weight.columns), "B": (parts[-1].part.stop, rank)}
        for side, shape in shapes.items() if module != "lm_head" else ():
            values = random.normal(0, 0.01, shape).astype(np.float32)
            tensors[f"base_model.model.{module}.lora_{side}.weight"] = values
    save_file(tensors, folder / TENSORS)
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return sum(values.size for values in tensors.values())


if __name__ == "__main__":
    main()
