"""A random chat model with a byte-level tokenizer, for tests of what steers an answer."""

import json

import tokenizers
from engine_graphs import decoder
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors
from usual_graphs import Usual

SPECIAL = [
    "<|im_start|>",
    "<|im_end|>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<|tool_call|>",
    "<|python_tag|>",
]
MARKUP = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]  # as Qwen's: plain
END, VOCABULARY = 1, 416  # which leaves some rows of the table without a token
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXT = """The kiln is hot, and the glaze runs. 12 345 6789 1000000 3.14159 1e999 naïve 東京
{"name": "weather", "arguments": {"city": "Paris", "days": [1, 2], "hot": true, "x": null}}
{"name": "fire", "parameters": {"cone": 10}}> >x >: <a> [b] user assistant system tool"""


def tokenizer():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([TEXT], trainer)
    backend.add_tokens([*MARKUP, ">>"])  # the last can end a marker and go on
    return backend


def sentencepiece():
    """Laid out as Llama 2's file is."""
    special = ["<unk>", "<s>", "</s>"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("e", "n"), ("en", "d"), ("▁", "end")]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁thendaHlowr"]
    pieces += ["".join(pair) for pair in merges]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.add_special_tokens(special)
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return backend


def text_files(template=CHATML):
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIAL[END]}
    return {
        "config": {"model_type": "llama"},
        "tokenizer": json.loads(tokenizer().to_str()),
        "tokenizer_config": config | {"chat_template": template},
    }


def graph():
    return decoder(vocabulary=VOCABULARY, layers=1, positions=2048, graph=Usual)


def user(text):
    return [{"role": "user", "content": text}]


def together(engine, requests):
    """The answers to pairs of a prompt and its options, which share one batch."""
    streams = [engine.stream(prompt, **options) for prompt, options in requests]
    return [stream.completion(list(stream)) for stream in streams]


def scripted(monkeypatch, engine, text):
    """Makes the model want to say `text`, and gives the options under which it is heard."""
    from modelkiln.engine.steering import Steered

    spelt = [engine._tokenizer.pieces.spelt(None, token) for token in range(VOCABULARY)]

    def score(self, start, logits):
        said = b"".join(spelt[token] for token in self.tokens[self.prompt_tokens :])
        rest = text.encode().removeprefix(said)
        logits[:] = [len(each) if rest.startswith(each) else -9 for each in spelt]
        logits[:, END] = 0.5
        real(self, start, logits)

    real = getattr(Steered.score, "real", Steered.score)
    score.real = real
    monkeypatch.setattr(Steered, "score", score)
    return {"logit_bias": {0: 0}, "max_tokens": 400}
