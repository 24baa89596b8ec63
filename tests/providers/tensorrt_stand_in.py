"""TensorRT's provider as its source describes it, over the CPU's.

It checks what modelkiln hands to the provider, and nothing of TensorRT itself. The rules it keeps:
a cache file's name does not depend on the weights; the file is written in place, when it is missing
or was made for other shapes; explicit shapes cover every open input, and a run stays within them.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
from onnxruntime import InferenceSession

TENSORRT, CUDA, CPU = (f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "CPU"))


class StandIn:
    def __init__(self, monkeypatch):
        self.device, self.spoil = "sm90", lambda logits: logits
        self.compiled, self.sessions = 0, []
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
        monkeypatch.setattr(onnxruntime, "InferenceSession", self._open)

    def _open(self, source, options=None, providers=(), **settings):
        if not providers or providers[0][0] not in (TENSORRT, CUDA):
            return InferenceSession(source, options, providers, **settings)
        assert settings == {"enable_fallback": False}
        self.sessions.append(_Session(self, source, options, dict(providers)))
        return self.sessions[-1]


class _Session:
    def __init__(self, owner, source, options, providers):
        self.owner, self.providers, self.options = owner, providers, providers.get(TENSORRT, {})
        self.places, self._results = {}, []
        self._source = source if isinstance(source, bytes) else Path(source)
        self._inner = InferenceSession(source, options, [CPU])
        self.get_inputs, self.get_outputs = self._inner.get_inputs, self._inner.get_outputs
        keys = (f"trt_profile_{bound}_shapes" for bound in ("min", "opt", "max"))
        self.shapes = [_parsed(self.options[key]) for key in keys if key in self.options]
        unknown = {p.name for p in self.get_inputs() if not all(type(n) is int for n in p.shape)}
        assert all(shapes.keys() == unknown for shapes in self.shapes)
        if self.shapes or not unknown:
            self._compile(self.shapes)

    def _compile(self, shapes):
        if self.options.get("trt_engine_cache_enable") != "True":
            self.owner.compiled += isinstance(self._source, Path) and TENSORRT in self.providers
            return
        name = f"{self._source.stem}_{self.owner.device}.engine"
        file = Path(self.options["trt_engine_cache_path"], name)
        if not file.exists() or json.loads(file.read_text()) != shapes:
            self.owner.compiled += 1
            file.write_text(json.dumps(shapes))

    def _check(self, feed):
        sizes = {name: list(array.shape) for name, array in feed.items()}
        if not self.shapes:
            self._compile([sizes])
            return
        least, _, most = self.shapes
        for name in least:
            assert np.all(np.clip(sizes[name], least[name], most[name]) == sizes[name]), name

    def get_providers(self):
        return list(self.providers)

    def get_provider_graph_assignment_info(self):
        read = onnx.load if isinstance(self._source, Path) else onnx.load_from_string
        nodes = read(self._source).graph.node
        return [SimpleNamespace(ep_name=next(iter(self.providers)), get_nodes=lambda: nodes)]

    def run(self, names, feed, _options=None):
        self._check(feed)
        return self._inner.run(names, feed)

    def io_binding(self):
        return _Binding()

    def run_with_iobinding(self, binding):
        self.places = binding.places
        results = self.run(list(binding.outputs), binding.feed)
        results[0] = self.owner.spoil(results[0])
        self._results += results  # an OrtValue made from an array does not own its memory
        binding.get_outputs = lambda: list(map(onnxruntime.OrtValue.ortvalue_from_numpy, results))


class _Binding:
    def __init__(self):
        self.feed, self.outputs, self.places = {}, [], {}

    def bind_cpu_input(self, name, array):
        self.feed[name], self.places[name] = array, "copied"

    def bind_ortvalue_input(self, name, value):
        self.feed[name], self.places[name] = value.numpy(), "bound"

    def bind_output(self, name, *place):
        self.outputs.append(name)
        self.places[name] = place

    def clear_binding_inputs(self):
        self.feed = {}


def _parsed(text):
    pairs = (item.split(":") for item in text.split(","))
    return {name: list(map(int, sizes.split("x"))) for name, sizes in pairs}
