"""CHECKPOINT TEXT FOLDER: write the text's windows and the fp32 model's view of them.

windows.npy is int64 [WINDOWS, WINDOW]; log_probs.npy is float32 [WINDOWS, SCORED, vocabulary].
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.method import SCORED, WINDOW, WINDOWS


def main(checkpoint: Path, text: Path, folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    ids = tokenizer(text.read_text(encoding="utf-8"), add_special_tokens=False)["input_ids"]
    if len(ids) < WINDOWS * WINDOW:
        sys.exit(f"{text} has {len(ids):,} tokens, but {WINDOWS * WINDOW:,} are needed.")
    windows = torch.tensor(ids[: WINDOWS * WINDOW]).reshape(WINDOWS, WINDOW)
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    with torch.inference_mode():
        log_probs = torch.cat(
            [
                model(window[None], use_cache=False, logits_to_keep=SCORED).logits.log_softmax(-1)
                for window in windows
            ]
        )
    folder.mkdir()
    np.save(folder / "windows.npy", windows.numpy())
    np.save(folder / "log_probs.npy", log_probs.numpy())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
