"""The installed `modelkiln` command, a small chat model for it, and transformers' answers."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from export_reference import write_tiny

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 256  # the small model's max_position_embeddings
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
TIMEOUT = 600  # turns a hang into a failure
KILLS_ITSELF = """
import signal, sys
from modelkiln.cli.commands import main
from modelkiln.contract import progress

words = sys.argv.pop(1)
progress.note = lambda line: line.startswith(words) and signal.raise_signal(signal.SIGKILL)
main()
"""


class Modelkiln:
    """Runs the command in `folder`, with a cache of its own there."""

    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "cache"
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("MODELKILN_")}
        self.environment["MODELKILN_CACHE"] = str(self.cache)

    def start(self, *arguments, program="modelkiln", **streams):
        command = [Path(sys.executable).with_name(program), *map(str, arguments)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
        return subprocess.Popen(command, cwd=self.folder, env=self.environment, text=True, **pipes)

    def __call__(self, *arguments, stdin="", status=0):
        return finish(self.start(*arguments), stdin, status)

    def killed_at(self, words, *arguments):
        """By SIGKILL, just as its progress would say a line that starts with `words`."""
        process = self.start("-c", KILLS_ITSELF, words, *arguments, program="python")
        finish(process, status=-signal.SIGKILL)

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json").stdout)

    def refuses(self, *arguments):
        """The error of a run that must end with status 2, with no output and no file changed."""
        before = self.files()
        done = self(*arguments, "--quiet", status=2)
        assert done.stdout == ""
        assert done.stderr.startswith("error: ") and done.stderr.count("\n") == 1, done.stderr
        assert self.files() == before
        assert not list(self.folder.rglob(".modelkiln-*"))
        return done.stderr

    def files(self):
        found = (p for p in self.folder.rglob("*") if p.is_file() and p.parent.name != "locks")
        return {path: path.stat().st_mtime_ns for path in found}

    def engines(self):
        return sorted((self.cache / "engines").iterdir())


def finish(process, stdin="", status=0):
    with process:
        try:
            stdout, stderr = process.communicate(stdin, TIMEOUT)
        finally:
            process.kill()
    assert process.returncode == status, stderr
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


def write_chat_model(folder):
    """A random Llama whose tokens are the words w0, w1 and so on. It has no end token."""
    import tokenizers
    import transformers

    write_tiny(folder, max_position_embeddings=CONTEXT, eos_token_id=None)
    words = [*(f"w{index}" for index in range(509)), "<user>", "<assistant>", "?"]
    vocabulary = {f"▁{word}": index for index, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="▁?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def user(text):
    return {"role": "user", "content": text}


def transformers_answer(checkpoint, prompt, tokens, **options):
    """The prompt's ids, and the ids and text of the greedy answer. No token ends it early."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    if isinstance(prompt, str):
        ids = tokenizer(prompt).input_ids
    else:
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    inputs = torch.tensor([ids])
    whole = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=tokens,
        do_sample=False,
        **options,
    )[0].tolist()
    return ids, whole[len(ids) :], tokenizer.decode(whole).removeprefix(tokenizer.decode(ids))
