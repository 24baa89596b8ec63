import itertools

import engine_chats
import pytest
from engine_graphs import decoder

from modelkiln.engine import Engine, build


@pytest.fixture
def built(tmp_path):
    """Builds a graph, and gives the engine's folder. `files` are the bundle's JSON files."""
    numbers = itertools.count()

    def make(graph, files=None, **options):
        folder = tmp_path / str(next(numbers))
        return build(graph.save(folder / "bundle", **files or {}), folder / "engine", **options)

    return make


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    """A q4 engine with no tokenizer and no end token. Tests must not change it."""
    folder = tmp_path_factory.mktemp("llama")
    bundle = decoder(storage="q4", accuracy_level=4).save(folder / "bundle", "model_q4")
    limits = {"max_input_len": 400, "max_kv_cache_capacity": 512, "max_batch_size": 3}
    return build(bundle, folder / "engine", **limits)


@pytest.fixture
def llama(llama_folder):
    with Engine.load(llama_folder, threads=2) as engine:
        yield engine


@pytest.fixture(scope="session")
def chatter_folders(tmp_path_factory):
    """The model of engine_chats.py for each back end. Tests must not change them."""
    root = tmp_path_factory.mktemp("chatter")
    bundle = engine_chats.graph().save(root / "bundle", **engine_chats.text_files())
    limits = {"max_input_len": 1500, "max_kv_cache_capacity": 2048, "max_batch_size": 3}
    backends = ("native", "onnxruntime")
    return {name: build(bundle, root / name, backend=name, **limits) for name in backends}


@pytest.fixture
def chatter(chatter_folders):
    with Engine.load(chatter_folders["native"], threads=1) as engine:
        yield engine


@pytest.fixture(params=["native", "onnxruntime", "speculating"])
def any_chatter(request, chatter_folders):
    name, settings = request.param, {}
    if name == "speculating":
        name, settings = "native", {"speculation": chatter_folders["native"], "tree_size": 4}
    with Engine.load(chatter_folders[name], threads=1, **settings) as engine:
        yield engine
