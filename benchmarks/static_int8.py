"""ResNet-50 in static int8 beside fp32, both in stock onnxruntime: top-1 agreement and speed.

python -m benchmarks.static_int8 [--rounds 0]

It needs the `torch` extra, scikit-image, and Debian's mate-backgrounds and lomiri-wallpapers-16.04.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnxruntime
from PIL import Image

from benchmarks.method import ROUNDS, THREADS
from modelkiln.contract import Bundle
from modelkiln.export import export
from modelkiln.quantize import quantize

MODEL = "microsoft/resnet-50"
MODE = "qdq"
TARGET = 0.95
CALIBRATION_CROPS, SCORED_CROPS = 6, 15  # of each photograph
TIMED_IMAGES = 20

_SCIKIT = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")
_WALLPAPERS = ("mate/nature/*.jpg", "*_by_*.jpg")


def scikit_photographs() -> list[Path]:
    return [Path(str(files("skimage") / "data" / name)) for name in _SCIKIT]


def crops(photographs: Sequence[Path], each: int, seed: int) -> Iterator[Image.Image]:
    """Squares at random places, from half the shorter side to all of it."""
    random = np.random.default_rng(seed)
    for file in photographs:
        with Image.open(file) as opened:
            image = opened.convert("RGB")
        image.thumbnail((1024, 1024))
        for _ in range(each):
            side = int(min(image.size) * random.uniform(0.5, 1))
            left, top = (int(random.integers(size - side + 1)) for size in image.size)
            yield image.crop((left, top, left + side, top + side))


def calibrated(
    bundle: Path, photographs: Sequence[Path], each: int, work: Path, in_float: Sequence[str] = ()
) -> Path:
    """The int8 graph, from a folder of `each` crops of every photograph."""
    (folder := work / "calibration").mkdir()
    for index, crop in enumerate(crops(photographs, each, seed=0)):
        crop.save(folder / f"{index:03}.png", compress_level=1)
    overrides = dict.fromkeys(in_float, "fp32")
    return quantize(bundle, work / MODE, MODE, calibration=folder, overrides=overrides).graph(MODE)


def pixels(bundle: Path, images: Iterator[Image.Image]) -> npt.NDArray[np.float32]:
    """As transformers prepares them, which is not the code that prepared the calibration images."""
    from transformers import AutoImageProcessor

    processor: Any = AutoImageProcessor.from_pretrained(bundle)
    return np.concatenate([processor(i, return_tensors="np")["pixel_values"] for i in images])


def open_session(graph: Path, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def logits(session: Any, images: npt.NDArray[np.float32]) -> npt.NDArray[np.float32]:
    return np.concatenate([session.run(["logits"], {"pixel_values": x[None]})[0] for x in images])


def milliseconds(
    sessions: dict[str, Any], images: npt.NDArray[np.float32], rounds: int
) -> dict[str, float]:
    """The median for one image, with the sessions taking turns."""
    times: dict[str, list[float]] = {name: [] for name in sessions}
    for _ in range(rounds):
        for name, session in sessions.items():
            logits(session, images[:2])  # outlasts the spinning of the other session's threads
            start = time.perf_counter()
            logits(session, images)
            times[name].append((time.perf_counter() - start) * 1000 / len(images))
    return {name: statistics.median(values) for name, values in times.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.epilog = "Example: python -m benchmarks.static_int8 --rounds 0"
    parser.add_argument("--bundle", type=Path, help=f"of {MODEL}; default: export it")
    parser.add_argument("--backgrounds", type=Path, default=Path("/usr/share/backgrounds"))
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="0 times nothing")
    parser.add_argument("--float", nargs="+", default=[], metavar="PATTERN", help="more layers")
    parser.add_argument("--threads", type=int, default=THREADS)
    arguments = parser.parse_args()
    found = [sorted(arguments.backgrounds.glob(pattern)) for pattern in _WALLPAPERS]
    if not all(found):
        parser.error("Run `apt install mate-backgrounds lomiri-wallpapers-16.04` for photographs.")
    photographs = [*scikit_photographs(), *found[0], *found[1]]
    seen, unseen = photographs[::2], photographs[1::2]

    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        bundle = arguments.bundle or export(MODEL, work / "fp32", trace=True).path
        graphs = {
            "fp32": Bundle(bundle).graph("fp32"),
            MODE: calibrated(bundle, seen, CALIBRATION_CROPS, work, arguments.float),
        }
        images = pixels(bundle, crops(unseen, SCORED_CROPS, seed=1))
        sessions = {mode: open_session(path, arguments.threads) for mode, path in graphs.items()}
        exact, rounded = (logits(session, images) for session in sessions.values())
        kept = int((exact.argmax(1) == rounded.argmax(1)).sum())
        sqnr = 10 * np.log10(np.square(exact).sum() / np.square(exact - rounded).sum())
        print(f"calibrated on {CALIBRATION_CROPS * len(seen)} crops of {len(seen)} photographs")
        print(
            f"top-1 kept on {kept} of {len(images)} crops of {len(unseen)} others: "
            f"{kept / len(images):.1%} (target {TARGET:.0%}); SQNR of the logits {sqnr:.1f} dB"
        )
        met = kept >= TARGET * len(images)
        if arguments.rounds:
            times = milliseconds(sessions, images[:TIMED_IMAGES], arguments.rounds)
            print(
                f"one image, {arguments.threads} threads: fp32 {times['fp32']:.1f} ms, "
                f"{MODE} {times[MODE]:.1f} ms: {times['fp32'] / times[MODE]:.2f}x as fast"
            )
            met &= times[MODE] < times["fp32"]
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
