"""pytorch_model.bin gives the bundle that safetensors gives, and none of its code runs."""

import json
import os
import pickle
import zipfile

import pytest
from export_reference import contents, edit_config

from modelkiln.contract import DamagedFileError, UnsupportedError
from modelkiln.export import export

pytestmark = pytest.mark.torch

BIN, UP = "pytorch_model.bin", "model.layers.1.mlp.up_proj.weight"


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def state(checkpoint):
    """The checkpoint's tensors, whose file is gone."""
    from safetensors.torch import load

    path = checkpoint / "model.safetensors"
    tensors = load(path.read_bytes())
    path.unlink()
    return tensors


@pytest.fixture(params=["zip", "legacy"])
def save(request, checkpoint):
    import torch

    def save(value, name=BIN):
        torch.save(value, checkpoint / name, _use_new_zipfile_serialization=request.param == "zip")
        return checkpoint / name

    return save


def assert_same_as_safetensors(checkpoint, state):
    from safetensors.torch import save_file

    found = contents(export(checkpoint, checkpoint.parent / "found").path)
    copies = {name: tensor.detach().contiguous().clone() for name, tensor in state.items()}
    save_file(copies, checkpoint / "model.safetensors")
    for path in checkpoint.glob("*.bin"):
        path.write_text("not read beside safetensors")
    assert found == contents(export(checkpoint, checkpoint.parent / "expected").path)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_views_parameters_and_a_shared_table(checkpoint, state, save, dtype):
    import torch

    tensors = torch.nn.Identity().state_dict()  # an OrderedDict with metadata, as models give
    tensors |= {name: tensor.to(getattr(torch, dtype)) for name, tensor in state.items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    tensors[UP] = tensors[UP].T.contiguous().T
    tensors["model.norm.weight"] = torch.nn.Parameter(tensors["model.norm.weight"])
    names = [f"model.layers.0.self_attn.{name}_proj.weight" for name in "kv"]
    tensors |= zip(names, torch.cat([tensors[name] for name in names]).chunk(2), strict=True)
    edit_config(checkpoint, tie_word_embeddings=True)
    save(tensors)
    assert_same_as_safetensors(checkpoint, tensors)


def test_shards(checkpoint, state, save):
    files = {name: f"pytorch_model-{number % 2}.bin" for number, name in enumerate(state)}
    for file in set(files.values()):
        save({name: state[name] for name in state if files[name] == file}, file)
    (checkpoint / f"{BIN}.index.json").write_text(json.dumps({"weight_map": files}))
    assert_same_as_safetensors(checkpoint, state)


def test_code_is_refused_and_does_not_run(checkpoint, state, save, tmp_path):
    extra = MakesFolder(tmp_path / "ran")
    save(state | {"extra": extra})
    with pytest.raises(UnsupportedError, match=r"pytorch_model\.bin.*mkdir"):
        export(checkpoint, tmp_path / "bundle")
    assert not (tmp_path / "ran").exists()
    pickle.loads(pickle.dumps(extra))
    assert (tmp_path / "ran").exists()


def test_a_training_state_is_not_a_model(checkpoint, state, save, tmp_path):
    save({"model": state, "step": 3})
    with pytest.raises(UnsupportedError, match="only tensors by name, but 'model'"):
        export(checkpoint, tmp_path / "bundle")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:200], "truncated"),
        (lambda data: data[:-100], "truncated"),
        (lambda data: b"<!doctype html>", "not a torch checkpoint"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_damage(checkpoint, state, save, tmp_path, damage, message):
    path = save(state)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DamagedFileError, match=f"pytorch_model.bin.*{message}"):
        export(checkpoint, tmp_path / "bundle")


@pytest.mark.parametrize(
    ("compression", "cut", "message"),
    [(zipfile.ZIP_DEFLATED, 0, "compressed"), (zipfile.ZIP_STORED, 4, "outside its data")],
)
def test_a_repacked_archive(checkpoint, state, tmp_path, compression, cut, message):
    import torch

    torch.save(state, tmp_path / BIN)
    with (
        zipfile.ZipFile(tmp_path / BIN) as old,
        zipfile.ZipFile(checkpoint / BIN, "w", compression) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name)[cut if name.endswith("/data/0") else 0 :])
    with pytest.raises(DamagedFileError, match=message):
        export(checkpoint, tmp_path / "bundle")
