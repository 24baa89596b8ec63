"""Having the base model write its own training text."""

import json
from pathlib import Path
from typing import Any

import torch

from modelkiln.contract import InputError, progress
from modelkiln.export.eagle.settings import Lesson
from modelkiln.export.eagle.texts import Entry, read_entries, render, tokenized
from modelkiln.export.tracing.messages import silenced

_BATCH = 64
_QUESTION_TOKENS, _ANSWER_TOKENS = 48, 192
_QUESTION_HEAT, _ANSWER_HEAT = 1.0, 0.6
_MARK = "\ue000"  # stands for the user's words, to find where a template puts them


def write_text(
    model: Any, tokenizer: Any, lesson: Lesson, positions: int, path: Path
) -> list[Entry]:
    """Adds to `path` until it has the lesson's tokens."""
    entries: list[Entry] = []
    if path.exists():
        written = path.read_bytes()
        whole = written[: written.rfind(b"\n") + 1]  # a kill may have cut the last line
        with path.open("ab") as file:
            file.truncate(len(whole))
        entries = read_entries(path) if whole else []
    count = sum(map(len, tokenized(entries, tokenizer, positions)))
    if count >= lesson.tokens:
        return entries
    writer = _Writer(model, tokenizer, positions)
    with progress.stage(f"Writing {lesson.tokens:,} tokens of text", lesson.tokens) as advance:
        advance(count)
        while count < lesson.tokens:
            size = min(_BATCH, 1 + (lesson.tokens - count) // _ANSWER_TOKENS)
            with torch.random.fork_rng([]):
                torch.manual_seed(lesson.seed * 1_000_003 + len(entries))
                batch = writer.batch(lesson.prompts, len(entries), size)
            if not (added := sum(map(len, tokenized(batch, tokenizer, positions)))):
                raise InputError("The model writes nothing of its own. Give --prompts or --text.")
            with path.open("a", encoding="utf-8") as file:
                for entry in batch:
                    key = "text" if isinstance(entry, str) else "messages"
                    print(json.dumps({key: entry}), file=file)
            entries += batch
            count += added
            advance(added)
    return entries


class _Writer:
    def __init__(self, model: Any, tokenizer: Any, positions: int) -> None:
        self._model, self._tokenizer, self._positions = model, tokenizer, positions
        ends = model.generation_config.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
        self._ends = [token for token in ends if token is not None]

    def batch(self, prompts: list[str] | None, first: int, size: int) -> list[Entry]:
        """Chats, or from a model without a chat template, continued text."""
        tokenizer = self._tokenizer
        asked = prompts and [prompts[(first + n) % len(prompts)] for n in range(size)]
        if not tokenizer.chat_template:
            blank = tokenizer.bos_token or tokenizer.eos_token or "\n"
            texts = self._continue(asked or [blank] * size, _ANSWER_TOKENS, _QUESTION_HEAT)
            return [start + text for start, text in zip(asked or [""] * size, texts, strict=True)]
        if not asked:
            opening = render(tokenizer, [{"role": "user", "content": _MARK}]).partition(_MARK)[0]
            asked = self._continue([opening] * size, _QUESTION_TOKENS, _QUESTION_HEAT)
        chats = [[{"role": "user", "content": question.strip()}] for question in asked]
        openings = [render(tokenizer, chat, to_answer=True) for chat in chats]
        answers = self._continue(openings, _ANSWER_TOKENS, _ANSWER_HEAT)
        return [
            [*chat, {"role": "assistant", "content": answer}]
            for chat, answer in zip(chats, answers, strict=True)
        ]

    def _continue(self, texts: list[str], most: int, temperature: float) -> list[str]:
        from transformers import GenerationConfig

        tokenizer = self._tokenizer
        rows = tokenizer(texts, add_special_tokens=not tokenizer.chat_template).input_ids
        width = max(map(len, rows))
        if width >= self._positions:
            raise InputError(
                f"A prompt has {width:,} tokens, and the model has {self._positions:,} positions. "
                "Shorten it."
            )
        pad = self._ends[0] if self._ends else 0
        settings = GenerationConfig(
            do_sample=True,
            temperature=temperature,
            top_k=200,
            top_p=1.0,
            repetition_penalty=1.0,
            max_new_tokens=min(most, self._positions - width),
            eos_token_id=self._ends or None,
            pad_token_id=pad,
        )
        with silenced():
            written = self._model.generate(
                torch.tensor([[pad] * (width - len(row)) + row for row in rows]),
                attention_mask=torch.tensor([[0] * (width - len(r)) + [1] * len(r) for r in rows]),
                generation_config=settings,
            )
        return list(tokenizer.batch_decode(written[:, width:], skip_special_tokens=True))
