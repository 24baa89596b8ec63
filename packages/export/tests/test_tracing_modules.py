"""Tracing a module from Python. Each graph is compared with torch in stock onnxruntime."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from modelkiln.contract import InputError, UnsupportedError
from modelkiln.export import export

pytestmark = pytest.mark.torch

BATCH = {"x": {0: "batch"}}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.drop = nn.Linear(16, 32), nn.Linear(32, 16), nn.Dropout(0.5)

    def forward(self, x):
        return x + self.drop(self.down(self.up(x).relu()))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(64, 16), nn.Linear(16, 64, bias=False)
        self.head.weight = self.table.weight
        self.blocks = nn.ModuleList([Block(), Block()])
        self.norm = nn.BatchNorm1d(16)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids, weights, scale=1.0):
        self.calls += 1
        x = self.table(ids) * weights[..., None] * scale
        for block in self.blocks:
            x = block(x)
        return {"scores": self.head(x), "states": x, "pooled": self.norm(x.mean(1))}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def run(bundle, **inputs):
    session = onnxruntime.InferenceSession(bundle.graph())
    results = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    return dict(zip((output.name for output in session.get_outputs()), results, strict=True))


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    """A module in training mode but for one block, its state before the export, and its bundle."""
    torch.manual_seed(0)
    module = Tagger()
    module.norm.running_mean.normal_()
    module.blocks[1].eval()
    examples = {"ids": torch.randint(64, (1, 6)), "weights": torch.rand(1, 6), "scale": 2.0}
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    modes, random = [part.training for part in module.modules()], torch.get_rng_state()
    axes = {name: {0: "batch", 1: "tokens"} for name in ("ids", "weights")}
    output = tmp_path_factory.mktemp("traced") / "bundle"
    bundle = export(module, output, example_inputs=examples, dynamic_axes=axes)
    kept = {
        "state": all(torch.equal(before[name], t) for name, t in module.state_dict().items()),
        "modes": modes == [part.training for part in module.modules()],
        "random": torch.equal(random, torch.get_rng_state()),
        "hooks": not any(part._forward_hooks for part in module.modules()),
    }
    return module.eval(), kept, bundle


@pytest.mark.parametrize("shape", [(1, 6), (2, 1), (5, 40)])
def test_an_example_of_batch_1_matches_torch_at_other_sizes(traced, shape):
    module, _, bundle = traced
    inputs = {"ids": torch.randint(64, shape), "weights": torch.rand(shape)}
    with torch.no_grad():
        expected = module(**inputs, scale=2.0)
    found = run(bundle, **inputs)
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        np.testing.assert_allclose(found[name], tensor, atol=1e-4 * float(tensor.abs().max()))


def test_the_module_is_left_as_it_was(traced):
    assert traced[1] == {"state": True, "modes": True, "random": True, "hooks": True}


def test_the_graph_has_our_versions_and_the_callers_names(traced):
    bundle = traced[2]
    onnx.checker.check_model(bundle.graph(), full_check=True)
    model = onnx.load(bundle.graph(), load_external_data=False)
    assert model.ir_version == 10
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 21)]
    assert not model.functions
    session = onnxruntime.InferenceSession(bundle.graph())
    assert {value.name: value.shape for value in session.get_inputs() + session.get_outputs()} == {
        "ids": ["batch", "tokens"],
        "weights": ["batch", "tokens"],
        "scores": ["batch", "tokens", 64],
        "states": ["batch", "tokens", 16],
        "pooled": ["batch", 16],
    }
    manifest = bundle.manifest
    assert set(manifest.files) == {"onnx/model.onnx", "onnx/model.onnx_data"}
    assert manifest.options["trace"]["checked_sizes"]["batch"] == [1, 2, 5]


def test_linears_and_blocks_are_labelled_and_a_tied_table_is_stored_once(traced):
    graph = onnx.load(traced[2].graph(), load_external_data=False).graph
    labels = [(e.key, e.value, node) for node in graph.node for e in node.metadata_props]
    linears = [f"blocks.{at}.{name}" for at in (0, 1) for name in ("up", "down")]
    assert [v for key, v, _ in labels if key == "modelkiln.module"] == ["table", *linears, "head"]
    layers = [(value, node.op_type) for key, value, node in labels if key == "modelkiln.layer"]
    assert layers == [("blocks.0", "Add"), ("blocks.1", "Add")]
    assert sum(sorted(tensor.dims) == [16, 64] for tensor in graph.initializer) == 1


def test_nothing_of_this_machine_is_left_in_the_bundle(traced):
    written = traced[2].graph().read_bytes() + json.dumps(traced[2].manifest.source).encode()
    for trace in (Path(__file__).name, str(Path(__file__).parent), "site-packages", "pkg.torch"):
        assert trace.encode() not in written


def test_nested_tuple_inputs_and_named_outputs(tmp_path):
    class Pair(nn.Module):
        def forward(self, both, negate):
            total = both[0].add_(both[1].sum(0))
            return -total if negate else total, both[1].argmax(1)

    examples = ([torch.randn(3, 4), torch.randn(2, 4)], True)
    first = examples[0][0].clone()
    bundle = export(
        Pair(),
        tmp_path,
        example_inputs=examples,
        dynamic_axes={"both.1": [0], "best": {0: "rows"}},
        output_names=["add", "best"],
    )
    assert torch.equal(examples[0][0], first)
    other = torch.randn(7, 4)
    found = run(bundle, **{"both.0": first, "both.1": other})
    np.testing.assert_allclose(found["add"], -(first + other.sum(0)), atol=1e-5)
    np.testing.assert_array_equal(found["best"], other.argmax(1))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.view(1, 4), r"pins 'batch' \(axis 0 of x\) to 1: it fails in torch"),
        (lambda x: x * len(x), r"'batch' \(axis 0 of x\) is 1: .* pins that size, as len"),
        (lambda x: x * 2 if x.shape[0] > 64 else x * 3, r"'batch' \(axis 0 of x\) is 65"),
        (lambda x: x * 2 if x.sum() > 0 else x * 3, "torch cannot export .* torch.cond"),
        (lambda x: x + torch.rand_like(x), "does not match torch .* random numbers"),
        (lambda x: x * float("nan"), "holds NaN"),
        (lambda x: (x, "label"), "'output.1' of type str"),
    ],
)
def test_a_graph_that_would_be_wrong_is_not_written(tmp_path, capfd, function, message):
    with pytest.raises(UnsupportedError, match=message):
        export(
            Function(function), tmp_path / "b", example_inputs=torch.ones(1, 4), dynamic_axes=BATCH
        )
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"example_inputs": None}, "needs example_inputs"),
        ({"example_inputs": {"y": torch.ones(1, 16)}}, "does not fit Block.forward.* takes x"),
        ({"example_inputs": (np.ones((1, 16)),)}, "holds no torch tensor"),
        ({"example_inputs": torch.ones(1, 3)}, r"fails in torch on .* x \[1, 3\]"),
        ({"dynamic_axes": {"input": [0]}}, "names 'input', but .* x, output"),
        ({"dynamic_axes": {"x": {2: "batch"}}}, "but it has 2"),
        ({"dynamic_axes": {"x": {0: "n", 1: "n"}}}, "'n' is 1 in one .* 16 in x"),
        ({"dynamic_axes": [0]}, "must be a dict"),
        ({"output_names": ["a", "b"]}, "returns 1"),
        ({"output_names": ["x"]}, "'x' names two"),
        ({"revision": "main"}, "revision is for a Hub id"),
        ({"layout": "parts"}, "not the layout parts"),
    ],
)
def test_a_wrong_argument_is_named(tmp_path, options, message):
    module = Block()
    with pytest.raises(InputError, match=message):
        export(module, tmp_path / "b", **{"example_inputs": torch.ones(1, 16)} | options)
    assert module.training


def test_what_is_not_an_fp32_module_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match=r"up\.weight is torch\.bfloat16"):
        export(Block().bfloat16(), tmp_path, example_inputs=torch.ones(1, 16))
    with pytest.raises(InputError, match="or a torch module, not dict"):
        export({}, tmp_path)
    with pytest.raises(InputError, match="example_inputs is for a torch module"):
        export("owner/name", tmp_path, example_inputs=torch.ones(1))


def test_torchs_own_encoder_with_a_padding_mask(tmp_path):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    module, key = nn.TransformerEncoder(layer, 2), "src_key_padding_mask"

    def inputs(*lengths):
        padding = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]
        return {"src": torch.randn(*padding.shape, 8), key: padding}

    bundle = export(module, tmp_path / "bundle", example_inputs=inputs(4, 3))
    given = inputs(2, 4)
    np.testing.assert_allclose(run(bundle, **given)["output"], module(**given).detach(), atol=1e-5)
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_is_refused(tmp_path):
    module = nn.Sequential(torch.jit.script(nn.ReLU()))
    with pytest.raises(UnsupportedError, match="0 is TorchScript"):
        export(module, tmp_path / "bundle", example_inputs=torch.ones(2))
