"""What a worker measures. One piece of code holds the clock for every engine."""

from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter

import numpy as np
import numpy.typing as npt

from benchmarks.engines import Driver, Scorer


def prefill(driver: Driver, prompt: Sequence[int], steps: int) -> float:
    """Tokens per second from an empty cache to the first new token, leaving room for `steps`."""
    # One token to spare, so that no engine's last timed step includes winding up the sequence.
    driver.reset(len(prompt) + 1 + steps + 1)
    start = perf_counter()
    driver.prefill(prompt)
    return len(prompt) / (perf_counter() - start)


def decode(driver: Driver, steps: int) -> float:
    """Tokens per second of `steps` more steps of the open sequence."""
    start = perf_counter()
    for _ in range(steps):
        driver.step()
    return steps / (perf_counter() - start)


def peak_resident(driver: Driver) -> int:
    """The most bytes that this process has had resident, mapped files included."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM:"))


def quality(driver: Scorer, folder: str) -> dict[str, float]:
    """Against what scripts/reference.py wrote: mean KL, and how often the top token agrees."""
    windows = np.load(Path(folder, "windows.npy"))
    reference = np.load(Path(folder, "log_probs.npy"), mmap_mode="r")
    divergences, agreements = [], []
    for window, expected in zip(windows, reference, strict=True):
        logits = driver.scored_logits(window.tolist())
        divergences.append(kl_divergence(expected, logits))
        agreements.append(expected.argmax(-1) == logits.argmax(-1))
    return {"kl": float(np.mean(divergences)), "top1": float(np.mean(agreements))}


def kl_divergence(
    reference: npt.NDArray[np.float32], logits: npt.NDArray[np.float32]
) -> npt.NDArray[np.float64]:
    """KL(reference || logits) in nats for each row. Neither need be normalised."""
    if reference.shape != logits.shape:
        raise ValueError(f"Expected logits of shape {reference.shape}, not {logits.shape}.")
    if not np.isfinite(logits).all():
        raise ValueError("The engine's logits are not all finite.")
    p, q = _log_softmax(reference), _log_softmax(logits)
    return np.asarray((np.exp(p) * (p - q)).sum(-1))


def _log_softmax(logits: npt.NDArray[np.float32]) -> npt.NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


TASKS: dict[str, Callable[..., object]] = {
    "time_prefill": prefill,
    "time_decode": decode,
    "peak_resident": peak_resident,
    "quality": quality,
}
