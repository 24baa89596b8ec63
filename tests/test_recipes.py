"""`modelkiln make`, on small random checkpoints."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from end_to_end import user
from export_reference import write_tiny
from passes_graphs import files
from typer.testing import CliRunner
from vision_checkpoints import write_tiny_vlm
from vision_reference import (
    FiveParts,
    five_part_prompt,
    greedy_reference,
    load_reference,
    picture,
    processor_inputs,
    prompt_positions,
    question,
    run_bundle,
)

from modelkiln.cli.recipes.command import COMMANDS
from modelkiln.cli.verify.command import COMMANDS as VERIFY
from modelkiln.contract import Bundle
from modelkiln.contract.command import make_app
from modelkiln.contract.manifest import list_files
from modelkiln.engine import Engine, build
from modelkiln.export import export
from modelkiln.export.passes import check_gpu_buffers, merge
from modelkiln.quantize import quantize

pytestmark = pytest.mark.torch

EXAMPLES = Path(__file__).parents[1] / "examples/recipes"
PARTS = ["decoder_model_merged", "embed_tokens", "vision_encoder"]
LATER = ["quantize", "fix-gpu-buffers", "merge"]


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes") / "smolvlm"
    return write_tiny_vlm(folder, "idefics3", text={"num_hidden_layers": 1})


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Makes a recipe, given as text or as an example's name, into tmp_path/out."""
    monkeypatch.setenv("MODELKILN_CACHE", str(tmp_path / "cache"))

    def make(model, recipe="", *arguments, status=0):
        path = EXAMPLES / recipe if recipe.endswith(".toml") else tmp_path / "recipe.toml"
        if path.parent == tmp_path:
            path.write_text(f"model = {json.dumps(str(model))}\noutput = 'out'\n{recipe}")
        else:
            arguments += ("--model", model, "-o", tmp_path / "out")
        result = command(COMMANDS, path, *arguments, "--json", status=status)
        return result.stderr if status else json.loads(result.stdout)

    return make


def command(commands, *arguments, status=0):
    app = make_app("", commands)
    result = CliRunner().invoke(app, [*map(str, arguments), "--quiet"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def steps(report, status="made"):
    return [(step["stage"], step["part"]) for step in report["steps"] if step["status"] == status]


def checked(report):
    """The bundle, which holds what the report, its manifest and its config say and no more."""
    bundle = Bundle(Path(report["bundle"]))
    assert list(bundle.manifest.files) == list_files(bundle.path)
    for name in bundle.manifest.files:
        bundle.manifest.check_content(bundle.path, name)
    written = {f"onnx/{file.name}" for file in bundle.path.glob("onnx/*")}
    assert written == {name for graph in report["graphs"] for name in graph["files"]}
    chunks = {Path(graph["graph"]).name: len(graph["files"]) - 1 for graph in report["graphs"]}
    assert for_browsers(bundle)["use_external_data_format"] == chunks
    return bundle


def for_browsers(bundle):
    return json.loads((bundle.path / "config.json").read_text())["transformers.js_config"]


def test_the_smollm2_example_gives_what_the_stages_give_by_hand(make, chat_model, tmp_path):
    bundle = checked(make(chat_model, "smollm2.toml"))
    assert list(bundle.graphs) == ["q4", "q4f16"]
    assert for_browsers(bundle)["dtype"] == {"model": "q4"}
    by_hand = quantize(export(chat_model, tmp_path / "fp32"), tmp_path / "q4")
    made, expected = (
        Engine.load(build(each, tmp_path / name, mode="q4", max_input_len=64))
        for each, name in ((bundle, "made"), (by_hand, "expected"))
    )
    np.testing.assert_array_equal(made.logits([1, 2, 3]), expected.logits([1, 2, 3]))
    assert made.generate([user("w1 w2")], max_tokens=3).text


def test_the_modes_of_transformers_js_are_made_and_verified(make, chat_model):
    recipe = """
        skip = ["slim"]
        [quantize]
        modes = ["q8", "bnb4"]
        per-channel = true
        override = "down_proj=q8w"
    """
    bundle = checked(make(chat_model, recipe))
    assert bundle.graph("q8").name == "model_quantized.onnx"
    assert for_browsers(bundle)["dtype"] == {"model": "q8"}
    assert b"MatMulNBits" in bundle.graph("q8").read_bytes()
    assert '"mode": "quantized"' in command(VERIFY, bundle.path, "--mode", "q8", "--json").stdout


def test_the_smolvlm_example_has_a_mode_for_each_part(make, smolvlm, tmp_path):
    bundle = checked(make(smolvlm, "smolvlm.toml"))
    assert [[*bundle.parts[part]] for part in PARTS] == [["q4", "q4f16"]] * 2 + [["fp16"]]
    assert for_browsers(bundle)["dtype"] == dict(zip(PARTS, ["q4", "q4", "fp16"], strict=True))
    records = bundle.manifest.options["quantized"]
    assert "Conv" in records["fp16"]["parts"]["vision_encoder"]["op_block_list"]
    assert "op_block_list" not in records["q4f16"]["parts"]["decoder_model_merged"]
    assert Engine.load(build(bundle, tmp_path / "engine", mode="q4", max_input_len=64)).takes_images


def test_unquantized_in_pieces_and_chunks_it_is_still_the_checkpoint(make, smolvlm, tmp_path):
    recipe = """
        quantize.modes = ["fp32"]
        fix-gpu-buffers.max-binding-size = "70kB"
        merge.chunk-size = "100kB"
    """
    bundle = checked(report := make(smolvlm, recipe))
    assert "Split tensor" in str(report["steps"])
    assert max(file.stat().st_size for file in bundle.path.glob("onnx/*")) <= 100_000
    assert for_browsers(bundle)["use_external_data_format"]["decoder_model_merged.onnx"] > 1
    model = load_reference(smolvlm)
    inputs = processor_inputs(smolvlm, question("What?", images=1), [picture(20, 20)])
    expected = greedy_reference(model, inputs, 6)[0]
    assert run_bundle(bundle, inputs, prompt_positions(model, inputs), 6)[0] == expected
    assert "checkpoint" in command(VERIFY, bundle.path, "--json").stdout
    engine = Engine.load(build(bundle, tmp_path / "engine", max_input_len=256))
    content = [{"type": "image", "image": picture(20, 20)}, {"type": "text", "text": "What?"}]
    assert engine.generate([user(content)], max_tokens=6, ignore_eos=True).token_ids == expected


@pytest.mark.parametrize("tied", [True, False])
def test_a_quantized_table_in_pieces_builds_the_same_engine(make, tmp_path, tied):
    """As a large vocabulary's is at WebGPU's default limit."""
    model = tmp_path / "model"
    write_tiny(model, tie_word_embeddings=tied, vocab_size=2048, max_position_embeddings=64)
    recipe = """
        skip = ["slim"]
        quantize.modes = ["q4", "q4f16"]
        fix-gpu-buffers.max-binding-size = "40kB"
    """
    logits = []
    for target in ("quantize", "all"):
        report = make(model, recipe, target)
        for mode in ("q4", "q4f16"):
            engine = build(report["bundle"], tmp_path / target / mode, mode=mode, max_input_len=8)
            logits.append(Engine.load(engine).logits([1, 1000, 2047]))
    assert "Split tensor 'model.embed_tokens" in str(report["steps"])
    np.testing.assert_array_equal(logits[:2], logits[2:])


def test_the_qwen_example_writes_five_parts_that_fit_webgpu(make, tmp_path):
    checkpoint = write_tiny_vlm(tmp_path / "qwen", "qwen2_vl")
    bundle = checked(make(checkpoint, "qwen2-vl-2b.toml"))
    graphs = sorted(bundle.path.glob("onnx/*"))
    assert [graph.name for graph in graphs] == [f"QwenVL_{x}_q4f16.onnx" for x in "ABCDE"]
    assert not any(map(check_gpu_buffers, graphs))
    exported = export(checkpoint, tmp_path / "fp32", layout="parts")
    by_hand = quantize(exported, tmp_path / "q4f16", "q4f16", op_block_list=["Conv", "Resize"])
    _, ids = five_part_prompt(checkpoint, image := picture(280, 280))
    made, expected = (FiveParts(b, "q4f16").generate(ids, 4, image) for b in (bundle, by_hand))
    assert made == expected


def test_a_changed_setting_redoes_only_what_depends_on_it(make, smolvlm, tmp_path):
    model = shutil.copytree(smolvlm, tmp_path / "model")
    recipe = "skip = ['slim']\n[parts.vision_encoder]\n"
    assert len(steps(make(model, recipe))) == 1 + 3 * len(LATER)
    again = make(model, f"# a comment\n{recipe}merge.external = false\n")
    assert steps(again) == [] and not again["written"]
    changes = {
        "merge.external = true": ["merge"],
        "quantize.op-block-list = ['MatMul']": LATER,
        "skip = []": ["slim", *LATER],
        "fix-gpu-buffers.max-buffers = 16": ["fix-gpu-buffers"],  # and the graph stays the same
    }
    for line, stages in changes.items():
        report = make(model, recipe := f"{recipe}{line}\n")
        assert steps(report) == [(stage, "vision_encoder") for stage in stages]
    (model / "model.safetensors").touch()
    report = make(model, recipe)
    assert steps(report) == [("export", None)]
    # Nothing outdated is kept, and a fresh start gives the same bundle.
    work, result = Path(report["work_folder"]), files(checked(report).path)
    assert len(list(work.iterdir())) == len(report["steps"]) - len(steps(report, "skipped"))
    shutil.rmtree(work)
    shutil.rmtree(tmp_path / "out")
    assert files(checked(make(model, recipe)).path) == result


def test_each_target_goes_on_from_the_last(make, chat_model):
    for target in ("export", "slim", "quantize", "size-limit", "fix-gpu-buffers", "merge", "all"):
        report = make(chat_model, "", target)
        expected = [] if target in ("size-limit", "all") else [target]
        assert [stage for stage, _ in steps(report)] == expected
        assert list(checked(report).graphs) == ["fp32" if target in ("export", "slim") else "q4"]
    make(chat_model, "", "export")
    assert steps(make(chat_model)) == []


def test_an_export_into_the_output_is_noticed(make, chat_model, tmp_path):
    recipe = "skip = ['slim', 'fix-gpu-buffers', 'merge']\nquantize.modes = ['q4', 'fp32']"
    make(chat_model, recipe)
    before = files(tmp_path / "out")
    assert "dtype" not in for_browsers(export(chat_model, tmp_path / "out"))
    assert make(chat_model, recipe)["written"] and files(tmp_path / "out") == before


def test_any_part_can_skip_any_stage(make, smolvlm):
    recipe = """
        size-limit.max-size = 1
        [parts]
        embed_tokens.skip = ["export"]
        vision_encoder.skip = ["slim", "quantize", "size-limit", "fix-gpu-buffers", "merge"]
        decoder_model_merged.skip = ["slim", "size-limit"]
    """
    report = make(smolvlm, recipe)
    assert steps(report) == [("export", None), *((stage, PARTS[0]) for stage in LATER)]
    assert len(steps(report, "skipped")) == 8
    names = ["decoder_model_merged_q4.onnx", "vision_encoder.onnx", "vision_encoder.onnx_data"]
    assert list(files(checked(report).path / "onnx")) == names
    assert "is not a part of" in make(smolvlm, "[parts.model]", status=2)


def test_a_graph_over_the_size_limit_is_left_out_and_reported(make, smolvlm, tmp_path):
    recipe = "skip = ['slim', 'merge']\nquantize.modes = ['fp32', 'q4']\nsize-limit.max-size = {}"
    sizes = {g["graph"]: g["size"] for g in make(smolvlm, recipe.format("'1GB'"))["graphs"]}
    assert make(smolvlm, recipe.format(max(sizes.values())))["left_out"] == []
    report = make(smolvlm, recipe.format(max(sizes.values()) - 1))
    largest = max(sizes, key=sizes.get)
    assert [(out["graph"], out["size"]) for out in report["left_out"]] == [
        (largest, sizes[largest])
    ]
    assert not (checked(report).path / largest).exists() and report["missing_parts"] == []

    report = make(smolvlm, recipe.format(min(sizes.values())))
    assert report["missing_parts"] == ["decoder_model_merged", "vision_encoder"]
    text = command(COMMANDS, tmp_path / "recipe.toml").stdout
    assert f"Left out: {largest} has {sizes[largest]:,} bytes" in text and "incomplete" in text
    before = files(tmp_path / "out")
    assert "Every graph is over the size limit" in make(smolvlm, recipe.format(1), status=2)
    assert files(tmp_path / "out") == before


def test_damage_is_mended_and_a_failure_loses_nothing(make, chat_model, tmp_path):
    recipe = "skip = ['slim']\n"
    graph = checked(make(chat_model, recipe)).graph()
    (tmp_path / "out/README.md").write_text("mine")
    before = files(tmp_path / "out")
    error = make(chat_model, recipe + "fix-gpu-buffers.max-binding-size = 8", status=2)
    assert "fix-gpu-buffers model_q4 failed" in error and "[parts.model.fix-gpu-buffers]" in error
    assert files(tmp_path / "out") == before

    (tmp_path / "out/config.json").write_text("{}")
    assert steps(make(chat_model, recipe)) == [] and files(tmp_path / "out") == before
    merge(graph, external=True)  # which keeps the manifest true
    assert make(chat_model, recipe)["written"] and files(tmp_path / "out") == before
    graph.write_bytes(b"also the cache's file, through a hard link")
    assert steps(make(chat_model, recipe)) == [("merge", "model")]
    status = graph.stat()
    graph.write_bytes(bytes(status.st_size))
    os.utime(graph, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "has changed since it was written" in make(chat_model, recipe, status=2)
    assert steps(make(chat_model, recipe)) == [("merge", "model")]
    assert files(tmp_path / "out") == before


def test_it_resumes_after_a_kill(make, modelkiln, smolvlm, tmp_path):
    make(smolvlm, "", "export")
    before = files(tmp_path / "out")
    modelkiln.killed_at("Quantizing", "make", "recipe.toml")  # the first of the graphs
    assert files(tmp_path / "out") == before and list(tmp_path.rglob(".modelkiln-*"))

    report = make(smolvlm)
    assert steps(report, "up to date")[:4] == [("export", None), *(("slim", p) for p in PARTS)]
    assert steps(report)[-1] == ("merge", "vision_encoder")
    assert not list(tmp_path.rglob(".modelkiln-*"))
    make(smolvlm, "", "-o", tmp_path / "unbroken")
    assert files(checked(report).path) == files(tmp_path / "unbroken")
