"""merge, and what every pass does to the files around a graph."""

import itertools
import json
import os
import shutil
from contextlib import suppress

import numpy as np
import onnx
import pytest
from passes_graphs import (
    BOOL,
    bits,
    command,
    constant,
    files,
    function,
    graph,
    linear,
    node,
    normal,
    save,
    stored_bytes,
)

from modelkiln.contract import DamagedFileError, InputError, OutputError
from modelkiln.contract.manifest import Manifest, list_files
from modelkiln.export.passes import check_gpu_buffers, fix_gpu_buffers, merge, slim

PASSES = [slim, merge, fix_gpu_buffers]


def everywhere(path):
    """Scattered tensors: an initializer, a Constant, one in each branch and one in a function."""
    first = graph([node("MatMul", "h a", "p")], {}, {"p": None}, {"a": normal(32, 32)})
    second = graph([constant("b", normal(32, 32)), node("MatMul", "h b", "q")], {}, {"q": None})
    steps = [constant("f", normal(32, 32)), node("MatMul", "u f", "v")]
    nodes = [
        constant("c", normal(32, 32)),
        node("MatMul", "x w", "g"),
        node("MatMul", "g c", "h"),
        node("If", "flag", "i", then_branch=first, else_branch=second),
        node("Linear", "i", "y", domain="local"),
    ]
    main = graph(nodes, {"x": [1, 32], "flag": (BOOL, [])}, {"y": [1, 32]}, {"w": normal(32, 32)})
    return save(path, main, functions=[function("Linear", steps, ["u"], ["v"])], data="scattered")


@pytest.mark.parametrize(
    ("settings", "suffixes"),
    [
        ({}, []),
        ({"external": True}, ["_data"]),
        ({"chunk_size": 9000}, ["_data", "_data_1", "_data_2"]),
    ],
)
def test_scattered_tensors_are_merged(tmp_path, settings, suffixes):
    path = everywhere(tmp_path / "before/X.onnx")
    feeds = [{"x": normal(1, 32), "flag": np.array(flag)} for flag in (True, False)]
    before = [bits(path, feed) for feed in feeds]
    assert len(files(path.parent)) == 6
    report = merge(path, **settings)
    assert [file.name for file in report.data] == [f"X.onnx{suffix}" for suffix in suffixes]
    moved = path.parent.rename(tmp_path / "after") / "X.onnx"
    sizes = {name: len(data) for name, data in files(moved.parent).items()}
    assert list(sizes) == [f"X.onnx{suffix}" for suffix in ["", *suffixes]]
    assert max(sizes.values()) <= settings.get("chunk_size", 30_000)
    assert sum(sizes.values()) == report.size
    assert [bits(moved, feed) for feed in feeds] == before
    assert stored_bytes(moved) == 5 * 4096
    merge(moved)  # and back into one file, from whichever form
    assert list(files(moved.parent)) == ["X.onnx"]
    assert [bits(moved, feed) for feed in feeds] == before


def test_the_limit_on_one_file_is_exact(tmp_path):
    path = linear(tmp_path / "g.onnx", data="data")
    size = merge(path, tmp_path / "a.onnx").size
    assert merge(path, tmp_path / "b.onnx", chunk_size=size).data == []
    assert merge(path, tmp_path / "c.onnx", chunk_size=size - 1).data != []


def test_a_tensor_larger_than_a_chunk_is_reported(tmp_path):
    result = command("merge", linear(tmp_path / "g.onnx"), "--chunk-size", "2kB", "--json")
    report = json.loads(result.stdout)
    assert len(report["data"]) == 3 and "4,096 bytes, more than the chunk" in report["notes"][0]


def test_strings_typed_fields_and_long_lists_of_sizes(tmp_path):
    parts = [f"y{index}" for index in range(200)]
    nodes = [node("Add", "x w", "h"), node("Split", "h sizes", parts)]
    nodes += [node("ArgMax", "x", "i"), node("Gather", "s i", "t")]  # 1.24 cannot fold strings
    outputs = dict.fromkeys(parts) | {"t": (onnx.TensorProto.STRING, None)}
    main = graph(nodes, {"x": [2000]}, outputs, {"sizes": [10] * 200, "s": ["word"] * 2000})
    main.initializer.append(onnx.helper.make_tensor("w", 1, [2000], normal(2000)))  # float_data
    path, feed = save(tmp_path / "g.onnx", main), {"x": normal(2000)}
    before = bits(path, feed)[:-1]
    assert merge(path, external=True).data[0].stat().st_size == 8000
    assert bits(path, feed)[:-1] == before
    assert onnx.load(path).graph.initializer[1].string_data == [b"word"] * 2000


@pytest.mark.parametrize("tool", PASSES)
def test_in_place_twice_and_then_moved(tmp_path, tool):
    path = linear(tmp_path / "a/g.onnx", data="g.onnx_data")
    before = bits(path)
    tool(path)
    once = files(path.parent)
    tool(path)
    assert files(path.parent) == once
    assert bits(path.parent.rename(tmp_path / "b") / "g.onnx") == before


def test_chunks_stay_chunks(tmp_path):
    path = merge(linear(tmp_path / "g.onnx"), chunk_size=5000).graph
    assert [file.stat().st_size for file in slim(path).data] == [4096] * 3


def test_data_that_another_graph_uses_is_kept(tmp_path):
    path = linear(tmp_path / "g.onnx", data="g.onnx_data")
    other, before = shutil.copy(path, tmp_path / "other.onnx"), files(tmp_path)
    expected = bits(path)
    with pytest.raises(OutputError, match=r"other\.onnx uses it too"):
        slim(path)
    assert files(tmp_path) == before
    assert "other.onnx uses it too" in merge(path).notes[0]
    assert bits(path) == bits(other) == expected


def test_only_its_own_output_is_replaced(tmp_path):
    path, theirs = linear(tmp_path / "g.onnx", data="data"), linear(tmp_path / "theirs.onnx", 1)
    (tmp_path / "new.onnx_data").write_text("notes")
    before = files(tmp_path)
    with pytest.raises(OutputError, match="did not write it"):
        merge(path, theirs)
    with pytest.raises(OutputError, match=r"new\.onnx_data would be replaced"):
        merge(path, tmp_path / "new.onnx", external=True)
    assert files(tmp_path) == before
    merge(path, tmp_path / "out.onnx", chunk_size=5000)
    merge(theirs, tmp_path / "out.onnx", external=True)
    assert bits(tmp_path / "out.onnx") == bits(theirs)
    assert files(tmp_path).keys() - before.keys() == {"out.onnx", "out.onnx_data"}
    assert files(tmp_path).items() > before.items()


@pytest.mark.parametrize("tool", PASSES)
def test_links_into_a_hub_cache(tmp_path, tool):
    cache = tmp_path / "models--someone--model"
    expected = bits(linear(cache / "blobs/g.onnx", data="g.onnx_data"))
    for folder in (cache / "snapshots/abc", tmp_path / "links"):
        folder.mkdir(parents=True)
        for name in ("g.onnx", "g.onnx_data"):
            (folder / name).symlink_to(cache / "blobs" / name)
    before = files(cache)
    with pytest.raises(OutputError, match="Hugging Face cache"):
        tool(cache / "snapshots/abc/g.onnx")
    assert bits(tool(cache / "snapshots/abc/g.onnx", tmp_path / "out/g.onnx").graph) == expected
    assert bits(tool(tmp_path / "links/g.onnx").graph) == expected
    assert files(cache) == before


@pytest.mark.parametrize("tool", [*PASSES, check_gpu_buffers])
@pytest.mark.parametrize("absolute", [False, True])
def test_data_outside_the_folder_is_refused(tmp_path, tool, absolute):
    model = onnx.load(linear(tmp_path / "g.onnx", data="data"), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = f"{tmp_path if absolute else '..'}/data"
    (tmp_path / "inner").mkdir()
    (path := tmp_path / "inner/g.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match=r"'w0'.*outside its folder"):
        tool(path)


@pytest.mark.parametrize("length", [0, 100, 9000])
def test_a_truncated_graph_is_refused(tmp_path, length):
    os.truncate(path := linear(tmp_path / "g.onnx"), length)
    with pytest.raises(DamagedFileError, match="truncated"):
        merge(path, external=True)


def bundle(folder):
    for seed, name in enumerate(("model.onnx", "model_q4.onnx")):
        linear(folder / "onnx" / name, seed, data=f"{name}_data")
    settings = {"use_external_data_format": True, "dtype": "q4"}
    (folder / "config.json").write_text(json.dumps({"transformers.js_config": settings}))
    Manifest.write(folder, "bundle", source={"name": "g"}, options={})
    return folder / "onnx/model.onnx"


def assert_consistent(folder, count):
    manifest = Manifest.read(folder)
    assert list(manifest.files) == list_files(folder) and manifest.source == {"name": "g"}
    for name in manifest.files:
        manifest.check_content(folder, name)
    assert json.loads((folder / "config.json").read_text())["transformers.js_config"] == {
        "use_external_data_format": {"model.onnx": count, "model_q4.onnx": 1},
        "dtype": "q4",
    }


def test_a_bundle_stays_consistent(tmp_path, monkeypatch):
    bundle(tmp_path)
    monkeypatch.chdir(tmp_path / "onnx")
    for settings, count in (({"chunk_size": 5000}, 3), ({}, 0), ({"external": True}, 1)):
        merge("model.onnx", **settings)
        assert_consistent(tmp_path, count)


def test_damage_in_a_bundle_is_not_made_to_look_right(tmp_path):
    path = bundle(tmp_path)
    with path.with_name("model.onnx_data").open("r+b") as file:
        file.write(b"oops")
    with pytest.raises(DamagedFileError, match="has changed since"):
        merge(path)


def reversed_data(path):
    """Lay the weights out backwards, so that the graph is wrong with any rewritten data."""
    model = onnx.load(path)
    model.graph.initializer.reverse()
    path.with_name("model.onnx_data").unlink()
    onnx.save(model, path, save_as_external_data=True, location="model.onnx_data")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer.reverse()
    path.write_bytes(model.SerializeToString())
    Manifest.write(path.parent.parent, "bundle", source={"name": "g"}, options={})


def test_a_kill_at_any_step_leaves_the_right_data(tmp_path, monkeypatch):
    """The folder is copied before every change to it, which is what a kill there would leave."""
    path = bundle(tmp_path / "bundle")
    reversed_data(path)
    expected, states, count = bits(path), [], itertools.count()

    def copying(change):
        def changed(*arguments, **keywords):
            with suppress(FileNotFoundError):
                states.append(shutil.copytree(tmp_path / "bundle", tmp_path / str(next(count))))
            return change(*arguments, **keywords)

        return changed

    with monkeypatch.context() as patch:
        for name in ("replace", "link", "unlink"):
            patch.setattr(os, name, copying(getattr(os, name)))
        merge(path, chunk_size=9000)
    assert len(states) > 10
    for folder in states:
        assert bits(folder / "onnx/model.onnx") == expected
        merge(folder / "onnx/model.onnx", chunk_size=9000)
        assert bits(folder / "onnx/model.onnx") == expected
        assert_consistent(folder, 2)


def test_a_new_output_with_no_extension_is_a_folder(tmp_path):
    source = linear(tmp_path / "g.onnx", data="scattered")
    assert command("merge", source, "-o", f"{tmp_path}/new/").exit_code == 0
    assert bits(tmp_path / "new/g.onnx") == bits(source)


@pytest.mark.parametrize("listed", [3, "g.onnx", [None], ["a\0b"], ["/elsewhere"], ["../other"]])
def test_a_damaged_journal_is_named_and_nothing_changes(tmp_path, listed):
    path = linear(tmp_path / "g.onnx", data="g.onnx_data")
    journal = tmp_path / ".g.onnx.modelkiln-journal"
    journal.write_text(json.dumps({"files": listed}))
    before = files(tmp_path)
    result = command("merge", path)
    assert result.exit_code == 2 and f"{journal} is damaged" in result.stderr
    assert files(tmp_path) == before
