"""Particular damage, which a random edit would seldom make, and what its error says."""

import io
import json
import pickle
import tarfile
import zipfile

import numpy as np
import onnx
import pytest
from fuzz_companions import COMPANIONS
from fuzz_targets import TARGETS
from fuzz_trials import Trial, bounded
from onnx import TensorProto, numpy_helper
from onnx.helper import make_node, make_opsetid, make_sparse_tensor, make_tensor

from modelkiln.contract import (
    DamagedFileError,
    InputError,
    ModelkilnError,
    RunnerError,
    UnsupportedError,
)
from modelkiln.contract.onnx_files import load_model
from modelkiln.contract.operator_library import OperatorLibrary
from modelkiln.nativebuild.packing.elf import read_library
from modelkiln.quantize import quantize


def read(name, folder, change):
    trial = Trial(name, folder, TARGETS | COMPANIONS)
    trial.path.write_bytes(change(trial.sample))
    with bounded():
        (TARGETS | COMPANIONS)[name].read(trial.path)


def in_model(change):
    def edit(data):
        model = onnx.ModelProto.FromString(data)
        change(model.graph)
        return model.SerializeToString()

    return edit


def in_json(*keys, to):
    def edit(data):
        holder = root = json.loads(data)
        for key in keys[:-1]:
            holder = holder[key]
        holder[keys[-1]] = to
        return json.dumps(root).encode()

    return edit


GRAPHS = {
    r"'FLOAT' has 3 float_data.* call for 3,000": lambda g: g.initializer[0].dims.append(1000),
    r"'FLOAT' has the shape \[3, -1\]": lambda g: g.initializer[0].dims.append(-1),
    "'FLOAT' cannot have the type 99": lambda g: setattr(g.initializer[0], "data_type", 99),
    "4,096 bytes for tensor 'inside'.* 128": lambda g: g.initializer[-2].dims.pop(),
    "needs 'absent', which nothing provides": lambda g: g.node[1].input.append("absent"),
    "'z' is computed from itself": lambda g: g.node[1].input.append("z"),
    r"\(If\) has too few inputs": lambda g: g.node[0].input.pop(),
    r"\(If\) lacks its input 0": lambda g: g.node[0].input.insert(0, ""),
    r"\(If\) lacks its attribute 'else_branch'": lambda g: g.node[0].ClearField("attribute"),
    r"\(Cast\) cannot give the type 99": lambda g: g.node.append(
        make_node("Cast", "z", "c", to=99)
    ),
    "input .* cannot have the type 0": lambda g: g.input[0].type.tensor_type.ClearField(
        "elem_type"
    ),
    "kv_num_heads of .* cannot be": lambda g: g.node.append(
        make_node("GroupQueryAttention", "z", "a", domain="com.microsoft", kv_num_heads=2**40)
    ),
    "not hold exactly one value": lambda g: g.node.append(make_node("Constant", [], "c")),
    "the graph has no output": lambda g: g.ClearField("output"),
    "else_branch of node 'if'.* wrong type": lambda g: setattr(g.node[0].attribute[0], "type", 2),
}


@pytest.mark.parametrize("message", GRAPHS)
def test_a_malformed_graph(tmp_path, message):
    with pytest.raises(DamagedFileError, match=rf"model\.onnx .*{message}"):
        read("onnx", tmp_path, in_model(GRAPHS[message]))


def test_what_onnxruntime_takes_beyond_the_standard_is_sound(tmp_path):
    path = Trial("onnx", tmp_path).path
    model = onnx.load(path, load_external_data=False)
    model.opset_import[0].version = 9
    model.graph.node.append(make_node("Constant", [], "c", value_float=2.0))  # from opset 12
    path.write_bytes(model.SerializeToString())
    assert len(load_model(path).graph) == 3
    model.opset_import.append(make_opsetid("ai.onnx", 13))
    model.graph.node.append(make_node("Unsqueeze", ["c", "INT64"], "u"))  # with no attribute
    path.write_bytes(model.SerializeToString())
    assert len(load_model(path).graph) == 4


def test_a_sparse_constant_is_not_called_damage(tmp_path):
    def add(graph):
        values = graph.initializer[0]
        sparse = make_sparse_tensor(
            values, make_tensor("at", TensorProto.INT64, [3], [0, 2, 4]), [9]
        )
        graph.node.append(make_node("Constant", [], "c", sparse_value=sparse))

    with pytest.raises(UnsupportedError, match=r"model\.onnx has a node with a sparse tensor"):
        read("onnx", tmp_path, in_model(add))


def test_a_newer_graph_asks_for_an_upgrade_only_if_it_cannot_be_read(tmp_path):
    path = Trial("onnx", tmp_path).path
    model = onnx.load(path, load_external_data=False)
    model.ir_version = onnx.IR_VERSION + 1
    path.write_bytes(model.SerializeToString())
    assert len(load_model(path).graph) == 2
    model.graph.initializer[0].data_type = 99
    path.write_bytes(model.SerializeToString())
    with pytest.raises(UnsupportedError, match=r"model\.onnx has ONNX format.*Upgrade"):
        load_model(path)


@pytest.mark.parametrize(
    ("opsets", "message"),
    [
        ({"": 2**40}, "is damaged: the domain '' cannot have the opset"),
        ({"": 1}, "has opset 1, and cannot be raised"),
    ],
)
def test_an_opset_that_cannot_be_quantized(tmp_path, opsets, message):
    def change(data):
        model = onnx.ModelProto.FromString(data)
        model.ClearField("opset_import")
        for cast in (node for node in model.graph.node if node.op_type == "Cast"):
            cast.op_type = "Identity"  # an old one names its type in words
            cast.ClearField("attribute")
        model.opset_import.extend(map(make_opsetid, opsets, opsets.values()))
        return model.SerializeToString()

    with pytest.raises(ModelkilnError, match=rf"bundle/onnx/model\.onnx {message}"):
        read("quantizing", tmp_path, change)


@pytest.mark.parametrize(
    ("operator", "stored"),
    [
        ("Reshape", np.ones((2, 2), "i8")),
        ("Reshape", np.float32([np.nan])),
        ("Reshape", np.int64([-1, -1, 0])),
        ("Mul", np.array(["a"], object)),
        ("Mul", np.ones(1, "c8")),
    ],
)
def test_a_stored_input_of_another_kind_does_not_lower(tmp_path, operator, stored):
    def rewire(graph):
        graph.initializer.append(numpy_helper.from_array(stored, "odd"))
        next(node for node in graph.node if node.op_type == operator).input[1] = "odd"

    with pytest.raises(UnsupportedError, match=r"model\.onnx does not lower"):
        read("lowering", tmp_path, in_model(rewire))


def test_a_lookup_in_a_number_does_not_stop_the_measuring(tmp_path):
    def rewire(graph):
        graph.initializer.append(numpy_helper.from_array(np.float32(2), "odd"))
        graph.node[0].input[0] = "odd"

    trial = Trial("quantizing", tmp_path)
    trial.path.write_bytes(in_model(rewire)(trial.sample))
    assert quantize(trial.path, tmp_path / "half", "fp16").graph("fp16").is_file()


def test_an_attribute_that_only_sounds_like_a_type(tmp_path):
    def rename(graph):
        graph.node[1].attribute[0].name = "to"  # a norm's epsilon

    trial = Trial("quantizing", tmp_path)
    trial.path.write_bytes(in_model(rename)(trial.sample))
    assert quantize(trial.path, tmp_path / "half", "fp16").graph("fp16").is_file()


def test_a_branch_that_reads_the_result_of_its_own_if(tmp_path):
    def loop(graph):
        graph.node[0].attribute[0].g.node.append(make_node("Neg", "y", "n"))

    trial = Trial("onnx", tmp_path)
    trial.path.write_bytes(in_model(loop)(trial.sample))
    with pytest.raises(DamagedFileError, match=r"model\.onnx .*computed from itself"):
        quantize(trial.path, tmp_path / "out")


def huge_array(_):
    header = b"{'descr': '<f4', 'fortran_order': False, 'shape': (1000000, 1000000)}\n"
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a.npy", b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header)
    return file.getvalue()


def huge_holes(_):
    member = tarfile.TarInfo("holes")
    member.pax_headers = {"GNU.sparse.map": "0,0", "GNU.sparse.size": str(64 << 20)}
    return member.tobuf() + bytes(1024)


def member_named(name):
    member = tarfile.TarInfo("member")
    member.pax_headers = {"path": name}
    return lambda _: member.tobuf() + bytes(1024)


def huge_memo(_):
    return pickle.NONE + pickle.LONG_BINPUT + (1 << 25).to_bytes(4, "little") + pickle.STOP


FILES = [
    ("onnx", lambda data: data.replace(b"outside", b"outsid\xff"), "onnx .*not valid text"),
    ("onnx", lambda data: data.replace(b"offset", b"oFfset"), "onnx .*'oFfset'"),
    ("npz", huge_array, r"inputs\.npz is damaged, or too large"),
    ("pickle", huge_memo, r"pytorch_model\.bin is truncated or is not"),
    ("payload-archive", huge_holes, r"tar\.gz holds 'holes'"),
    ("payload-archive", member_named("a\0b"), r"tar\.gz holds 'a"),
    ("payload-archive", member_named("n" * 300), r"tar\.gz holds 'n"),
    ("payload-archive", member_named("modelkiln.json/a"), r"tar\.gz holds 'modelkiln"),
    (
        "payload-list",
        in_json("options", "payloads", 0, "archives", 0, "name", to="n" * 250),
        r"modelkiln\.json has a damaged entry",
    ),
    ("manifest", in_json("files", "n" * 300, to={}), r"modelkiln\.json .*no file can be called"),
    (
        "manifest-onnxruntime",
        in_json("files", "config.json", "size", to=10**400),
        r"modelkiln\.json .*'size' is out of range",
    ),
    ("manifest", in_json("options", "provider", to=[]), r"modelkiln\.json .*'provider'"),
    ("plan", in_json("ops", 0, "modules", to=[1]), r"plan\.json is not a valid plan"),
    ("plan", in_json("buffer_widths", 0, to=2**26), r"plan\.json .*wider than"),
    ("adapter-config", in_json("exclude_modules", to="k{99999999999}"), "bad regular expression"),
]


@pytest.mark.parametrize(("name", "change", "message"), FILES, ids=[case[0] for case in FILES])
def test_a_damaged_file(tmp_path, name, change, message):
    with pytest.raises(DamagedFileError, match=message):
        read(name, tmp_path, change)


def test_a_run_path_that_is_not_utf8_is_overwritten_and_nothing_after_it(tmp_path):
    trial = Trial("elf", tmp_path)
    trial.path.write_bytes(trial.sample.replace(b"/../lib", b"/../l\xe9b"))
    start = trial.sample.index(old := b"$ORIGIN/../lib\0")
    assert read_library(trial.path).edits[start] == b"$ORIGIN".ljust(len(old), b"\0")


def test_a_schema_that_only_python_takes_for_json(tmp_path):
    with pytest.raises(InputError, match=r"jsonl, line 3: .*not strict JSON"):
        read("batch", tmp_path, lambda data: data.replace(b'[1, "b"]', b"[%d]" % 10**400))


STRIP = {"type": "Strip", "content": "H", "start": 1, "stop": 9}
COMPANION_FILES = {
    "a panic on loading": ("tokenizer", in_json("model", "merges", 0, 1, to="<unk>"), "can read"),
    "a panic on encoding": (
        "tokenizer",
        in_json("post_processor", "special_tokens", to={}),
        "cannot encode",
    ),
    "a panic on decoding": ("tokenizer", in_json("decoder", to=STRIP), "cannot decode"),
    "half a character": ("tokenizer-config", in_json("bos_token", to="\ud800"), "Unicode"),
    "a million tokens": ("tiles", in_json("size", "longest_edge", to=1000), "limit is 262,144"),
    "too few tokens": ("draft-tokens", lambda data: data[:-4], "does not fit"),
}


@pytest.mark.parametrize(("name", "change", "words"), COMPANION_FILES.values(), ids=COMPANION_FILES)
def test_a_damaged_companion_is_named(tmp_path, name, change, words):
    with pytest.raises(ModelkilnError, match=f"{COMPANIONS[name].file}.* {words}"):
        read(name, tmp_path, change)


def test_an_unknown_rule_of_a_token_is_not_printed_among_the_results(tmp_path, capfd):
    read("tokenizer-config", tmp_path, in_json("added_tokens_decoder", "300", "rule", to=True))
    assert capfd.readouterr().out == ""


def test_an_operator_library_that_is_cut_anywhere_is_named(tmp_path):
    """Left to itself, dlopen would die of SIGBUS on most of these."""
    TARGETS["elf"].write(tmp_path)
    whole, path = (tmp_path / "lib.so").read_bytes(), tmp_path / "cut.so"
    assert not OperatorLibrary.load(tmp_path / "lib.so").has("onnx_Add")
    for data in [*(whole[:end] for end in range(0, len(whole), 61)), b"<html>Not found" * 9]:
        path.write_bytes(data)
        with pytest.raises(RunnerError, match=r"cut\.so does not load"):
            OperatorLibrary.load(path)
