import json
import shutil
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
from fault_jobs import JOBS, Server
from safetensors.numpy import save_file

from modelkiln.export import export

DISK_BYTES = 32 << 20
WIDTH = 64  # of everything in the model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A Llama of one layer, as each command runs dozens of times."""
    (folder := tmp_path_factory.mktemp("faults") / "model").mkdir()
    config = dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size"), WIDTH)
    config |= {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 2}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 128}))
    layer, random = "model.layers.0", np.random.default_rng(0)
    matrices = ["model.embed_tokens", "lm_head", *(f"{layer}.self_attn.{x}_proj" for x in "qkvo")]
    matrices += [f"{layer}.mlp.{x}_proj" for x in ("gate", "up", "down")]
    norms = ["model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    shapes = dict.fromkeys(matrices, (WIDTH, WIDTH)) | dict.fromkeys(norms, WIDTH)
    weights = {f"{name}.weight": random.random(shape, np.float32) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(WIDTH)}, "w0")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """`disk` is a small file system of its own, unless `no_disk` says why there is none."""
    server = Server()
    with server.process:
        server.disk = tmp_path_factory.mktemp("disk")
        server.no_disk = server.ask("mount", folder=server.disk, size=DISK_BYTES)
        yield server


@pytest.fixture(scope="session")
def jobs(server, model, tmp_path_factory):
    """Gives the job of a name, in a folder of its own that is on the small disk if there is one."""
    bundle = export(model, model.with_name("bundle")).path

    @cache
    def projects():
        native, folder = job("native"), tmp_path_factory.mktemp("projects")
        for _ in range(2):
            native.recover()
            shutil.copytree(native.files / "project", folder / str(native.version))
        return folder / "0", folder / "1"

    @cache
    def job(name):
        folder = server.disk / name
        files = folder if server.no_disk else server.view(folder)
        shutil.rmtree(files, ignore_errors=True)
        files.mkdir()
        inputs = SimpleNamespace(model=model, bundle=bundle, projects=projects)
        return JOBS[name](server, folder, inputs, files)

    return job


@pytest.fixture(params=JOBS)
def job(request, jobs):
    job, failures = jobs(request.param), request.session.testsfailed
    yield job
    if request.session.testsfailed > failures:  # which must not fail the next test too
        job.run(job.version)
