"""One training run, from the base's checkpoint to the draft's. Each stage can be resumed."""

import pickle
import time
from pathlib import Path

import torch
from safetensors.torch import save

from modelkiln.contract import DamagedFileError, InputError, RunnerError, progress
from modelkiln.contract.output import staged_file
from modelkiln.contract.textfiles import write_json
from modelkiln.export.architecture import Decoder
from modelkiln.export.eagle.description import layer_settings
from modelkiln.export.eagle.fitting import Base, Fitting, Score
from modelkiln.export.eagle.folder import WEIGHTS, WORK
from modelkiln.export.eagle.head import EPSILON, ROPE_THETA, WINDOW
from modelkiln.export.eagle.settings import Budget, Lesson
from modelkiln.export.eagle.teacher import teach
from modelkiln.export.eagle.texts import Entry, tokenized
from modelkiln.export.layout import CONFIG
from modelkiln.export.tracing.pretrained import load_pretrained, load_tokenizer

_FEWEST_TOKENS = 128
_REPORT_S = 120


def run(
    checkpoint: Path, decoder: Decoder, output: Path, lesson: Lesson, budget: Budget, vocab: int
) -> None:
    work, tokenizer = output / WORK, load_tokenizer(checkpoint)
    model = load_pretrained(checkpoint, "AutoModelForCausalLM").requires_grad_(False)
    entries: list[Entry] | None = lesson.entries
    if entries is None:
        from modelkiln.export.eagle.writing import write_text

        entries = write_text(model, tokenizer, lesson, decoder.positions, work / "text.jsonl")
    texts = list(tokenized(entries, tokenizer, decoder.positions))
    if (count := sum(map(len, texts))) < _FEWEST_TOKENS:
        raise InputError(f"The text has {count} tokens, and training needs {_FEWEST_TOKENS}.")
    lessons = teach(model, texts, lesson.layers, work / "states.bin")
    embedding, lm_head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    base = Base(decoder, embedding.data, lm_head.data * decoder.logit_scale)
    del model
    fitting = Fitting(base, lessons, lesson.seed)
    score = _fit(fitting, budget, work / "progress.pt")
    progress.note(f"After {fitting.step:,} steps: {_described(score)}")
    _publish(fitting, base, lesson, vocab, output)


def _fit(fitting: Fitting, budget: Budget, saved: Path) -> Score:
    spent = 0.0
    if saved.exists():
        try:
            state = torch.load(saved, weights_only=True)
            fitting.restore(state)
            spent = state["seconds"]
        except (EOFError, KeyError, OSError, RuntimeError, pickle.UnpicklingError) as error:
            raise DamagedFileError(f"{saved} is damaged. Remove it to fit afresh.") from error
        progress.note(f"Resuming after step {fitting.step:,}.")
    steps = budget.steps_for(fitting.steps_per_epoch)
    started = reported = time.monotonic()
    started -= spent

    def keep() -> None:
        with staged_file(saved) as path, path.open("wb") as file:
            try:
                torch.save(fitting.state() | {"seconds": time.monotonic() - started}, file)
            except RuntimeError as error:  # which is how torch reports a failed write
                raise error.__context__ or error from None

    with progress.stage("Training the draft", 1000) as advance:
        shown = 0
        while (share := budget.share(fitting.step, steps, time.monotonic() - started)) < 1:
            advance(int(1000 * share) - shown)
            shown = int(1000 * share)
            try:
                fitting.advance(share)
            except torch.linalg.LinAlgError as error:
                raise RunnerError(
                    f"Training met NaN at step {fitting.step:,}. Check the base's checkpoint."
                ) from error
            if time.monotonic() - reported > _REPORT_S:
                keep()
                progress.note(f"Step {fitting.step:,} ({share:.0%}): {_described(fitting.score())}")
                reported = time.monotonic()
        keep()
    return fitting.score()


def _described(score: Score) -> str:
    depths = ", ".join(f"{share:.0%}" for share in score.agreement)
    return f"held-out loss {score.loss:.3f}; first choice is the base's in {depths}, by depth."


def _publish(fitting: Fitting, base: Base, lesson: Lesson, vocab: int, output: Path) -> None:
    decoder, kept = base.decoder, fitting.by_frequency[:vocab].sort().values
    tensors = fitting.head.published() | {
        "lm_head.weight": base.lm_head[kept],
        "d2t": kept - torch.arange(vocab),
        "t2d": torch.zeros(decoder.vocab_size, dtype=torch.bool).index_fill(0, kept, True),
    }
    config = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": decoder.hidden_size,
        "intermediate_size": decoder.mlp_size,
        "num_attention_heads": decoder.heads,
        "num_key_value_heads": decoder.heads,
        "head_dim": decoder.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": EPSILON,
        "rope_theta": ROPE_THETA,
        "max_position_embeddings": decoder.positions,
        "sliding_window": WINDOW,
        "vocab_size": decoder.vocab_size,
        "draft_vocab_size": vocab,
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
        **layer_settings(lesson.layers),
    }
    with staged_file(output / WEIGHTS) as path:
        path.write_bytes(save(tensors, {"format": "pt"}))  # save_file lets only the owner read it
    with staged_file(output / CONFIG) as path:
        write_json(path, config)
