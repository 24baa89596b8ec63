"""One greedy generation, by transformers.js in a page and by onnxruntime in Python."""

import base64
import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime

_GENERATE = (Path(__file__).parent / "generate.js").read_text()
BLANK = "package.json"  # a page on the server's origin that starts no model of its own

# Relative to the largest logit. In fp16 each runtime has other nodes that it widens to fp32.
TOLERANCES = {"fp32": 1e-4, "q4": 1e-4, "fp16": 1e-2, "q4f16": 1e-2}


class Run(NamedTuple):
    inputs: dict
    answer: list
    logits: np.ndarray  # [answer, vocabulary]


def in_browser(page, dtype, device, tokens, images=None, **prompt):
    request = {"dtype": dtype, "device": device, "tokens": tokens, **prompt}
    request["images"] = images and [_data_url(image) for image in images]
    done = page.evaluate(_GENERATE, request)
    inputs = {name: _array(tensor) for name, tensor in done["inputs"].items()}
    return Run(inputs, done["answer"], np.concatenate([_array(row) for row in done["logits"]]))


def in_python(graph, ids, tokens, embed=None):
    """`embed` turns ids into a VLM decoder's input."""
    session = open_session(graph)
    names = [value.name.replace("present", "past_key_values") for value in session.get_outputs()]
    inputs = {value.name: value for value in session.get_inputs()}
    cache = {
        name: np.zeros((1, value.shape[1], 0, value.shape[3]), _TYPES[value.type])
        for name, value in inputs.items()
        if name.startswith("past_key_values")
    }
    positions = np.arange(ids.shape[1])[None]
    answer, logits, length = [], [], ids.shape[1]
    for step in range(tokens):
        feed = {"inputs_embeds": embed(ids)} if embed else {"input_ids": ids}
        feed |= {"attention_mask": np.ones((1, length + step), np.int64), "position_ids": positions}
        feed = {name: value for name, value in feed.items() if name in inputs}
        cache = dict(zip(names, session.run(None, feed | cache), strict=True))
        logits.append(cache.pop("logits")[0, -1])
        answer.append(int(logits[-1].argmax()))
        ids = np.array([answer[-1:]])
        positions = positions[:, -1:] + 1
    return Run({}, answer, np.stack(logits))


def open_session(graph):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    return onnxruntime.InferenceSession(graph, options)


def with_float_activations(graph):
    """A copy of the graph, beside it, whose linears do not round their inputs to int8.

    onnxruntime rounds them on x86 and not on wasm, which would hide smaller differences.
    """
    model = onnx.load(graph, load_external_data=False)
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 1
    copy = graph.with_suffix(".float")
    copy.write_bytes(model.SerializeToString())
    return copy


def distance(ours, theirs):
    return np.abs(ours.logits - theirs.logits).max() / np.abs(theirs.logits).max()


def assert_agree(ours, theirs, mode):
    assert ours.answer == theirs.answer
    print(f"distance {distance(ours, theirs):.2g} over {len(ours.answer)} tokens")
    assert distance(ours, theirs) < TOLERANCES[mode]


_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


def _array(tensor):
    return np.frombuffer(base64.b64decode(tensor["base64"]), tensor["type"]).reshape(tensor["dims"])


def _data_url(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
