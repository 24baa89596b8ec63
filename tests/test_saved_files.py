"""Every reader of files that people write, on those files as their editors save them."""

import contextlib
import io
import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from end_to_end import user
from export_reference import contents
from onnx import helper, numpy_helper
from typer.testing import CliRunner

from modelkiln.cli.chat import chat
from modelkiln.cli.recipes.plan import read_plan
from modelkiln.contract import InputError, ModelkilnError, progress
from modelkiln.contract.command import make_app
from modelkiln.contract.textfiles import MAX_DEPTH
from modelkiln.engine import Engine, build
from modelkiln.engine.batch_file import read_batch
from modelkiln.engine.commands import COMMANDS
from modelkiln.engine.lora.peft import read_adapter
from modelkiln.engine.prompting import Flags
from modelkiln.export import export
from modelkiln.export.eagle.texts import read_entries, read_prompts
from modelkiln.nativebuild.project import Project
from modelkiln.quantize import quantize
from modelkiln.quantize.commands import COMMANDS as QUANTIZE
from modelkiln.quantize.running import decoder

ROOT = Path(__file__).parents[1]
REQUEST = json.dumps({"messages": [user("w1 café")]}, ensure_ascii=False)
TEXTS = {
    "recipe.toml": '# modèle\nmodel = "owner/name"\n[quantize]\nmodes = ["q8"]\n',
    "batch.json": f'{{\n"top_k": 3,\n"requests": [{REQUEST}]\n}}\n',
    "batch.jsonl": f'{{"top_k": 3}}\n{REQUEST}\n\n{REQUEST}\n',
    "schema.json": '{\n"enum": ["café"]\n}\n',
    "training.jsonl": f'{{"text": "café"}}\n{REQUEST}\n',
    "prompts.txt": "w1 café\n\nw2\n",
    "chat.txt": "w1\n/clear\nw2\n/exit\nw3\n",
    "text.txt": "".join(f"w{line} w{line + 1} w{line + 2} w7\n" for line in range(150)),
    "adapter/adapter_config.json": '{\n"peft_type": "LORA",\n"r": 2,\n"lora_alpha": 6\n}\n',
}


def command(commands, *words):
    app, words = make_app("", commands), [*map(str, words), "--quiet"]
    done = CliRunner().invoke(app, words, catch_exceptions=False)
    if done.exit_code:
        raise ModelkilnError(done.stderr)
    return done


def exported(folder):
    return contents(export(folder / "checkpoint", folder / "out").path)


def in_transformers(folder):
    """As `export --trace`, `verify` and `train-draft` load it."""
    from modelkiln.export.tracing.pretrained import load_pretrained, load_tokenizer

    tokenizer, model = load_tokenizer(folder / "checkpoint"), load_pretrained(folder / "checkpoint")
    prompt = tokenizer.apply_chat_template([user("w1")], tokenize=False)
    return prompt, model.generation_config.to_dict(), model.lm_head.weight.sum().item()


def answered(folder):
    with Engine.load(build(folder / "bundle", folder / "out"), threads=1) as engine:
        return engine.generate([user("w1")], max_tokens=4).text


def loaded(folder):
    with Engine.load(folder / "engine", threads=1) as engine:
        return engine.generate([user("w1")], max_tokens=4).text


def adapter(folder):
    return repr(read_adapter(folder / "adapter").pairs)


def calibrated(folder):
    options = {"method": "gptq", "calibration": folder / "text.txt"}
    quantize(folder / "bundle", folder / "out", mode="q4", **options)
    return contents(folder / "out/onnx")


def evaluated(folder):
    words = [folder / "bundle", "-o", folder / "out", "--mode", "q4", "--eval", folder / "text.txt"]
    report = command(QUANTIZE, *words).stdout
    assert "perplexity" in report
    return report.replace(str(folder), "")


def chatted(folder):
    with (
        (folder / "chat.txt").open() as lines,
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(io.StringIO()) as answers,
        Engine.load(folder / "engine", threads=1) as engine,
    ):
        patch.setattr(sys, "stdin", lines)
        chat(engine, Flags(max_tokens=3), [])
    return answers.getvalue()


MODEL = ["tokenizer_config.json", "config.json", "generation_config.json", "tokenizer.json"]
MODEL += ["chat_template.jinja"]
# Each reader's files, and what it makes of the folder that has them.
READERS = {
    "export": ([f"checkpoint/{name}" for name in MODEL], exported),
    "transformers": ([f"checkpoint/{name}" for name in MODEL], in_transformers),
    "build": ([f"bundle/{name}" for name in MODEL], answered),
    "engine": ([f"engine/{name}" for name in (*MODEL, "plan.json", "modelkiln.json")], loaded),
    "adapter": (["adapter/adapter_config.json"], adapter),
    "native": (["kernels/build.toml"], lambda at: Project.load(at / "kernels").content_id()),
    "recipe": (["recipe.toml"], lambda at: read_plan(at / "recipe.toml").recipe),
    "batch": (["batch.json"], lambda at: read_batch(at / "batch.json")),
    "batch lines": (["batch.jsonl"], lambda at: read_batch(at / "batch.jsonl")),
    "schema": (["schema.json"], lambda at: Flags(json_schema=str(at / "schema.json")).options),
    "training": (["training.jsonl"], lambda at: read_entries(at / "training.jsonl")),
    "prompts": (["prompts.txt"], lambda at: read_prompts(at / "prompts.txt")),
    "chat": (["chat.txt"], chatted),
    "calibration": (["text.txt"], calibrated),
    "evaluation": (["text.txt"], evaluated),
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory, chat_model, chat_bundle, chat_engine):
    folder = tmp_path_factory.mktemp("plain")
    kernels = ROOT / "packages/nativebuild/tests/sample"
    sources = {"checkpoint": chat_model, "bundle": chat_bundle, "engine": chat_engine}
    for name, source in (sources | {"kernels": kernels}).items():
        shutil.copytree(source, folder / name)
    (folder / "adapter").mkdir()
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    shapes = {f"{module}.lora_A.weight": (2, 4), f"{module}.lora_B.weight": (4, 2)}
    tensors = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, folder / "adapter/adapter_model.safetensors")
    for name, text in TEXTS.items():
        (folder / name).write_text(text, encoding="utf-8")
    return folder


@pytest.fixture
def copy(plain, tmp_path, monkeypatch):
    monkeypatch.setenv("MODELKILN_CACHE", str(tmp_path / "cache"))

    def copy(name="mes modèles [1] $x", files=(), encoding="utf-8"):
        folder = shutil.copytree(plain, tmp_path / name)
        for path in (folder / file for file in files):
            path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
        return folder

    return copy


@pytest.mark.parametrize("reader", READERS)
def test_marks_line_ends_and_paths_change_nothing(copy, reader):
    files, read = READERS[reader]
    expected = read(copy("plain"))
    assert expected
    for encoding in ("utf-8-sig", "utf-16"):
        assert read(copy(f"mes modèles [{encoding}] $x", files, encoding)) == expected


@pytest.mark.parametrize("reader", READERS)
def test_utf_16_with_no_mark_is_named(copy, reader):
    (first, *_), read = READERS[reader]
    place = "standard input" if reader == "chat" else Path(first).name
    with pytest.raises(ModelkilnError, match=f"{place} .*Save it as UTF-8"):
        read(copy(files=[first], encoding="utf-16-le"))


@pytest.mark.parametrize(
    "reader",
    [
        name
        for name, (files, _) in READERS.items()
        if not files[0].endswith(".txt") and name not in ("transformers", "build", "engine")
    ],
)
def test_nesting_past_the_limit_is_named(copy, reader):
    """transformers has its own parser, and a bundle's or an engine's files have their hashes."""
    (first, *_), read = READERS[reader]
    path, lists = copy() / first, "[" * MAX_DEPTH + "]" * MAX_DEPTH
    path.write_text(f"a = {lists}" if path.suffix == ".toml" else f'{{"a": {lists}}}')
    with pytest.raises(ModelkilnError, match=f"{path.name}.* the limit is {MAX_DEPTH} levels"):
        read(path.parents[first.count("/")])


@pytest.mark.parametrize("reader", ["batch", "batch lines", "schema", "training"])
def test_a_key_with_two_values_is_refused(copy, reader):
    (name,), read = READERS[reader]
    (path := copy() / name).write_text('{"requests": [], "top_k": 1, "top_k": 2}')
    with pytest.raises(ModelkilnError, match=f"{name}.* gives 'top_k' two different values"):
        read(path.parent)


@pytest.mark.parametrize("name", ["batch.json", "batch.jsonl"])
def test_an_empty_file_of_requests_cannot_replace_earlier_answers(tmp_path, name):
    (tmp_path / name).write_text("\n")
    with pytest.raises(ModelkilnError, match=f"{name} .* It is empty"):
        read_batch(tmp_path / name)


def test_a_long_text_is_tokenized_in_pieces_to_the_same_ids(chat_model, monkeypatch):
    tokenizer, lengths = decoder.load_tokenizer(chat_model), []
    text = "".join(f"w{index % 500} {'x' * (index % 199 + 1)} " for index in range(11_000))

    def encode(piece, **options):
        lengths.append(len(piece))
        return tokenizer.encode(piece, **options)

    monkeypatch.setattr(decoder, "load_tokenizer", lambda _: SimpleNamespace(encode=encode))
    assert decoder.tokenize(chat_model, text).tolist() == tokenizer.encode(text).ids
    assert max(lengths) <= 1_000_000 < len(text)


def test_a_changed_text_is_not_taken_for_one_saved_again(copy):
    path = copy(files=["engine/chat_template.jinja"]) / "engine/chat_template.jinja"
    path.write_text(path.read_text().replace("assistant", "user"), "utf-16")
    with pytest.raises(ModelkilnError, match=r"chat_template\.jinja has .* but was written with"):
        loaded(path.parents[1])


def test_names_in_a_model_cannot_drive_the_terminal(tmp_path, capfd):
    name, graph = "\x1b]0;title\x07[red]", tmp_path / "model/model.onnx"
    x, y = (helper.make_tensor_value_info(key + name, 1, [name, 64]) for key in "xy")
    weight = numpy_helper.from_array(np.eye(64, dtype=np.float32), "w" + name)
    node = helper.make_node("MatMul", [x.name, weight.name], [y.name], name)
    body, opsets = (
        helper.make_graph([node], name, [x], [y], [weight]),
        [helper.make_opsetid("", 17)],
    )
    graph.parent.mkdir()
    graph.write_bytes(
        helper.make_model(body, opset_imports=opsets, ir_version=8).SerializeToString()
    )
    runs = [
        command(COMMANDS, "exec", graph, "--nodes"),
        command(QUANTIZE, graph.parent, "-o", tmp_path / "q4", "--mode", "q4"),
    ]
    assert r"\x1b]0;title\x07[red]" in runs[0].output
    assert not set("".join([*(done.output for done in runs), *capfd.readouterr()])) & set(
        "\x1b\x07"
    )


def test_a_prompt_and_a_schema_may_come_from_cat(capsys):
    saved = "\ufeffone\r\ntwo\r\n\r"  # the shell drops the last LF
    assert Flags().prompt(saved) == [user("one\ntwo")]
    assert Flags(json_schema="\ufeff{}\r").options == Flags(json_schema="{}").options
    with progress.shown():
        assert Flags(raw=True).prompt(saved) == saved
    assert "byte order mark" in capsys.readouterr().err


def test_a_path_that_is_not_utf_8_works_or_is_named(copy):
    folder = copy(os.fsdecode("modèle".encode("latin-1")))
    done = command(
        COMMANDS, "build", "--onnx-dir", folder / "bundle", "--engine-dir", folder / "out"
    )
    assert done.stdout_bytes == bytes(folder / "out") + b"\n"
    with pytest.raises(InputError, match=r"is not UTF-8.*Rename"):
        build(folder / "bundle", folder / "other", backend="onnxruntime")
