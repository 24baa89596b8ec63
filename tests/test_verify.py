"""`modelkiln verify`: honest models pass, and a layer whose weights are damaged is named."""

import json
import shutil
import sys

import numpy as np
import onnx
import pytest
from end_to_end import SMOLLM2
from export_reference import write_tiny
from typer.testing import CliRunner
from vision_checkpoints import write_tiny_vlm
from vision_reference import picture

from modelkiln.cli.recipes.command import COMMANDS as RECIPE_COMMANDS
from modelkiln.cli.verify.command import COMMANDS
from modelkiln.contract import Bundle
from modelkiln.contract.command import make_app
from modelkiln.engine import build
from modelkiln.engine.plan import BITS_PER_WEIGHT, PLAN, WEIGHTS, Plan
from modelkiln.export import export
from modelkiln.quantize import quantize

pytestmark = pytest.mark.torch

MODES = ("fp32", "fp16", "q8w", "q4", "q4f16")
LAYER = "model.layers.1"  # the middle one of three


def verify(*arguments, status=0):
    done = CliRunner().invoke(
        make_app("", COMMANDS), [*map(str, arguments), "--threads", "1"], catch_exceptions=False
    )
    assert done.exit_code == status, done.output
    return done


def results(*arguments, status=0):
    report = json.loads(verify(*arguments, "--json", status=status).stdout)
    assert report["passed"] == (status == 0)
    return {result["mode"]: result for result in report["results"]}


def blamed(*arguments):
    (result,) = results(*arguments, status=1).values()
    return result["first_divergence"]


def overwrite(path, offset, size, change):
    """By default a weight's first half is lost, as by a write that was cut short."""
    with path.open("r+b") as file:
        file.seek(offset)
        content = file.read(size)
        file.seek(offset)
        file.write(change(content) if change else bytes(size // 2))


def damage_graph(graph, module, change=None):
    tensors = onnx.load(graph, load_external_data=False).graph.initializer
    weight = max((t for t in tensors if module in t.name), key=lambda t: np.prod(t.dims))
    place = {entry.key: entry.value for entry in weight.external_data}
    file = graph.with_name(place["location"])
    overwrite(file, int(place.get("offset", 0)), int(place["length"]), change)


def damage_engine(engine, module, change=None):
    (weight,) = (op.weight for op in Plan.read(engine / PLAN).ops if module in op.modules)
    size = int(weight.rows * weight.columns * BITS_PER_WEIGHT[weight.storage] / 8)
    overwrite(engine / WEIGHTS, weight.offset, size, change)


def scaled(factor):
    return lambda content: (np.frombuffer(content, np.float32) * np.float32(factor)).tobytes()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("verify")
    # With the usual, larger weights, rounding to 4 bits really does change most of its tokens.
    checkpoint = write_tiny(root / "llama", num_hidden_layers=3, initializer_range=0.08)
    bundle = export(checkpoint, root / "bundle")
    for mode in MODES[1:]:
        quantize(bundle, bundle, mode)
    return bundle


@pytest.fixture
def bundle(original, tmp_path):
    return Bundle(shutil.copytree(original, tmp_path / "bundle"))


@pytest.fixture(params=["checkpoint", "graph"])
def source(request, original, monkeypatch):
    """The kind of source that verify is to find. For `graph`, torch cannot be imported."""
    if request.param == "graph":
        for name in ("torch", "transformers"):
            monkeypatch.setitem(sys.modules, name, None)
    return request.param


def test_every_honest_mode_passes_and_the_source_is_named(original, source):
    found = results(original.path)
    # The fp32 graph is not compared with itself.
    assert found.keys() == set(MODES[source == "graph" :])
    for result in found.values():
        assert result["source"]["kind"] == source
        assert list(result["layers"])[:3] == [f"model.layers.{n}" for n in range(3)]
        assert result["outputs"].keys() == {"logits, prefill", "logits, cached steps"}
    errors = [found[mode]["layers"][LAYER] for mode in ("fp16", "q8w", "q4")]
    assert 0 < errors[0] < errors[1] < errors[2]


@pytest.mark.parametrize("mode", MODES[1:])
def test_a_bundles_damaged_layer_is_named_and_no_other(bundle, source, mode):
    damage_graph(bundle.graph(mode), f"{LAYER}.mlp.down_proj")
    result = results(bundle.path, "--mode", mode, status=1)[mode]
    assert (result["first_divergence"], result["source"]["kind"]) == (LAYER, source)
    assert result["layers"]["model.layers.2"] < result["tolerance"]["layer"]
    assert any("has changed since it was written" in note for note in result["notes"])


@pytest.mark.parametrize("mode", ["fp32", "q4"])
def test_an_engine_passes_until_a_layer_is_damaged(bundle, source, mode):
    engine = build(bundle, bundle.path.with_name("engine"), mode=mode)
    assert results(engine)[mode]["source"]["kind"] == source
    damage_engine(engine, f"{LAYER}.mlp.down_proj")
    assert blamed(engine) == LAYER


@pytest.mark.parametrize("dialect", ["onnxruntime", "standard"])
@pytest.mark.parametrize("factor", [1.02, np.nan])
def test_a_slight_fault_or_a_nan_shows_at_fp32(original, tmp_path, dialect, factor):
    bundle = export(original.path.with_name("llama"), tmp_path / "bundle", dialect=dialect)
    engine = build(bundle, tmp_path / "engine")
    damage_graph(bundle.graph(), f"{LAYER}.self_attn.o_proj", scaled(factor))
    damage_engine(engine, f"{LAYER}.self_attn.o_proj", scaled(factor))
    assert f"FAILED: first diverges at {LAYER}," in verify(bundle.path, status=1).stdout
    assert blamed(engine) == LAYER


def test_damage_within_the_rounding_fails_by_the_manifest(bundle):
    graph = bundle.graph("q4")
    damage_graph(graph, f"{LAYER}.mlp.down_proj", lambda old: bytes([old[0] ^ 1]))
    assert "FAILED: its weights have changed" in verify(graph, status=1).stdout
    verify(graph, "--tolerance", 0.7)
    model = onnx.load(graph, load_external_data=False)
    model.producer_name = "a tool that saved it anew"
    graph.write_bytes(model.SerializeToString())
    assert "has changed since it was written" in verify(graph).stdout


def test_a_damaged_head_or_embedding_is_placed(bundle):
    damage_graph(bundle.graph("q8w"), "embed_tokens")
    assert "layers.0 (or what comes before it)" in verify(bundle.graph("q8w"), status=1).stdout
    damage_graph(bundle.graph("fp32"), "lm_head")
    assert blamed(bundle.graph("fp32")) == "after the last layer"


def test_the_tolerance_decides(original):
    arguments = (original.path, "--mode", "q4")
    result = results(*arguments)["q4"]
    worst = max([*result["layers"].values(), *result["outputs"].values()])
    assert "PASSED" in verify(*arguments, "--tolerance", worst * 1.01).stdout
    assert "FAILED" in verify(*arguments, "--tolerance", worst * 0.99, status=1).stdout


def test_an_eagle_draft_is_refused_by_name(tmp_path):
    (tmp_path / "model.onnx").touch()
    (tmp_path / "config.json").write_text('{"draft_vocab_size": 18}')
    assert "is an EAGLE draft" in verify(tmp_path, status=2).stderr


def test_a_quantized_bundle_elsewhere_leads_to_its_source(original, source, tmp_path):
    alone = quantize(original, tmp_path / "alone", "q8w")
    assert results(alone.path)["q8w"]["source"]["kind"] == source


def test_what_make_writes_is_verified_though_it_has_no_fp32_graph(
    original, source, tmp_path, monkeypatch
):
    monkeypatch.setenv("MODELKILN_CACHE", str(tmp_path / "cache"))
    checkpoint = original.path.with_name("llama")
    recipe = f'model = "{checkpoint}"\noutput = "made"\n[quantize]\nmodes = ["q4f16"]\n'
    (tmp_path / "recipe.toml").write_text(recipe)
    done = CliRunner().invoke(make_app("", RECIPE_COMMANDS), [str(tmp_path / "recipe.toml")])
    assert done.exit_code == 0, done.output
    made = Bundle(tmp_path / "made")
    assert made.graphs.keys() == {"q4f16"}
    found = results(made.path)["q4f16"]["source"]
    assert found["kind"] == source and found["name"].endswith(str(checkpoint))
    model = onnx.load(made.graph())
    (weight,) = (
        t
        for t in model.graph.initializer
        if f"{LAYER}.mlp.down" in t.name
        and t.data_type == onnx.TensorProto.UINT8
        and len(t.dims) == 3
    )
    weight.raw_data = weight.raw_data[::-1]
    made.graph().unlink()  # it is a link into the recipe's store
    onnx.save(model, tmp_path / "made/onnx/model_q4f16.onnx")
    assert blamed(made.path) == blamed(made.path, "--source", checkpoint) == LAYER


def test_a_damaged_fp32_graph_is_found_and_is_not_used_as_a_source(bundle, source):
    damage_graph(bundle.graph("fp32"), f"{LAYER}.mlp.down_proj")
    assert blamed(bundle.path, "--mode", "fp32") == LAYER
    verify(bundle.path, "--mode", "q8w")


def test_another_tools_folder_has_no_labels_so_its_linears_are_compared(bundle):
    (bundle.path / "modelkiln.json").unlink()
    for graph in bundle.graphs.values():
        model = onnx.load(graph, load_external_data=False)
        for node in model.graph.node:
            del node.metadata_props[:]
        graph.write_bytes(model.SerializeToString())
    verify(bundle.graph("q4"))
    damage_graph(bundle.graph("q4"), f"{LAYER}.mlp.up_proj")
    assert f"{LAYER}.mlp.up_proj" in blamed(bundle.graph("q4")).replace("/", ".")


@pytest.mark.parametrize(
    ("family", "tower"),
    [("idefics3", "vision_model.encoder.layers.1"), ("qwen2_5_vl", "visual.blocks.1")],
)
def test_three_graphs_and_their_engine(tmp_path, family, tower):
    bundle = export(write_tiny_vlm(tmp_path / "vlm", family), tmp_path / "bundle")
    quantize(bundle, bundle, "q8w")
    engine = build(bundle, tmp_path / "engine", mode="fp32")
    picture(60, 90).save(tmp_path / "photo.png")
    assert results(bundle.path).keys() == {"fp32", "q8w"}
    for options in (["--image", tmp_path / "photo.png"], ["--source", bundle.path]):
        assert any(name.endswith(tower) for name in results(engine, *options)["fp32"]["layers"])
    damage_graph(bundle.parts["decoder_model_merged"]["q8w"], "layers.1.mlp.down_proj")
    for options in ([], ["--source", bundle.path]):
        assert blamed(bundle.path, "--mode", "q8w", *options).endswith("model.layers.1")
    damage_graph(next(engine.glob("vision/*.onnx")), f"{tower}.mlp")
    assert blamed(engine).endswith(tower)


def test_five_parts(tmp_path):
    checkpoint = write_tiny_vlm(tmp_path / "vlm", "qwen2_vl")
    sizes = {"max_length": 96, "image_size": (56, 84)}
    bundle = export(checkpoint, tmp_path / "bundle", layout="parts", **sizes)
    quantize(bundle, bundle, "q4f16")
    assert results(bundle.path).keys() == {"fp32", "q4f16"}
    damage_graph(bundle.parts["QwenVL_E"]["q4f16"], "layers.1.mlp.down_proj")
    for options in ([], ["--source", bundle.path]):
        assert blamed(bundle.path, "--mode", "q4f16", *options).endswith("layers.1")
    damage_graph(bundle.parts["QwenVL_A"]["fp32"], "blocks.1.mlp")
    assert blamed(bundle.path, "--mode", "fp32").endswith("visual.blocks.1")


@pytest.mark.slow
def test_a_traced_checkpoint(tmp_path):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.ViTConfig(
        num_hidden_layers=2, image_size=32, initializer_range=0.2, **sizes
    )
    transformers.set_seed(0)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    bundle = export(tmp_path / "vit", tmp_path / "bundle", trace=True)
    quantize(bundle, bundle, "q8w")
    found = results(bundle.path)
    assert [r["source"]["kind"] for r in found.values()] == ["checkpoint"] * 2
    layer = list(found["q8w"]["layers"])[1]
    assert layer.endswith(".1")
    damage_graph(bundle.graph("q8w"), f"{layer}.")
    np.savez(tmp_path / "own.npz", pixel_values=np.random.default_rng(0).random((3, 3, 32, 32)))
    for options in ([], ["--source", bundle.path, "--inputs", tmp_path / "own.npz"]):
        assert blamed(bundle.path, "--mode", "q8w", *options) == layer
    np.savez(tmp_path / "own.npz", x=np.ones(1))
    refused = verify(bundle.path, "--inputs", tmp_path / "own.npz", status=2)
    assert "holds x, but the graph takes pixel_values" in refused.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere does not exist"),
        (["."], "holds no ONNX graph"),
        (["bundle", "--mode", "q2"], "has no mode q2"),
        (["bundle", "--tolerance", "nan"], "--tolerance must be a number"),
        (["bundle", "--runner", "cpu_avx2"], "--runner is for an engine"),
        (["bundle", "--image", "a.png"], "is a text model"),
        (["bundle", "--prompt", "Hello"], "has no tokenizer.json"),
        (["bundle", "--inputs", "bundle/config.json"], "not an .npz file"),
        (["bundle", "--inputs", "ids.npz"], "holds token id 512"),
        (["bundle", "--mode", "fp32", "--source", "bundle"], "is itself"),
    ],
)
def test_a_mistake_is_not_a_divergence(bundle, monkeypatch, arguments, message):
    monkeypatch.chdir(bundle.path.parent)
    np.savez("ids.npz", input_ids=[1, 512])
    done = verify(*arguments, status=2)
    assert message in done.stderr
    assert done.stdout == ""


def test_a_context_that_is_no_number_is_named(bundle):
    path = bundle.path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"max_position_embeddings": "long"}))
    assert "max_position_embeddings in the model's config" in verify(bundle.path, status=2).stderr


@pytest.mark.hub
@pytest.mark.slow
def test_a_real_model_passes_at_four_bits_until_a_layer_is_damaged(tmp_path):
    bundle = export(SMOLLM2, tmp_path / "bundle")
    small = tmp_path / "small"
    for mode in ("q4", "q4f16"):
        quantize(bundle, small, mode)
    assert [r["source"]["kind"] for r in results(small).values()] == ["checkpoint"] * 2
    graph = Bundle(small).graph("q4")
    damage_graph(graph, "model.layers.8.self_attn.q_proj", lambda old: b"\x88" * len(old))  # zeros
    assert blamed(small, "--mode", "q4") == "model.layers.8"
