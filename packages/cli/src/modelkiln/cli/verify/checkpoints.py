"""A checkpoint in transformers, as the reference (the `torch` extra)."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from modelkiln.cli.verify.recording import LOGITS, Names, Recording, Sample
from modelkiln.contract import InputError, ModelkilnError
from modelkiln.engine.probing import EMBEDDINGS
from modelkiln.export.tracing.blocks import watching
from modelkiln.export.tracing.calling import FlatModule
from modelkiln.export.tracing.messages import one_line, silenced
from modelkiln.export.tracing.pretrained import load_pretrained

# How exporters name a linear's result, such as /model/layers.0/mlp/up_proj/MatMul_output_0.
_LINEAR = re.compile(r"/?(.+)/(?:MatMul|Gemm|Conv|Add)[_/]output(?:_0)?")


class Pretrained:
    def __init__(self, folder: Path, auto: str | None, threads: int) -> None:
        torch.set_num_threads(threads)
        self._folder = folder
        self._model = load_pretrained(folder, auto)
        self._modules = dict(self._model.named_modules())
        self._parameters = inspect.signature(self._model.forward).parameters

    def match(self, names: Names) -> dict[str, tuple[str, str]]:
        if layers := {name: (name, own) for name in names.layers if (own := self._find(name))}:
            return layers
        # A bias is added after the product, so the last value of a scope is the module's result.
        scopes = {found[1]: name for name in names.values if (found := _LINEAR.fullmatch(name))}
        return {
            own: (name, own)
            for scope, name in scopes.items()
            if (own := self._find(scope.replace("/", ".")))
            and not any(True for _ in self._modules[own].children())
            and hasattr(self._modules[own], "weight")
        }

    def run(self, sample: Sample, taps: Mapping[str, str], recording: Recording) -> None:
        def see(layer: str, output: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(recording.see(layer, output.numpy()))

        def see_embeddings(_module: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
            return arguments, keywords | {EMBEDDINGS: see(EMBEDDINGS, keywords[EMBEDDINGS])}

        with ExitStack() as stack:
            stack.enter_context(self._explained())
            modules = {layer: self._modules[name] for layer, name in taps.items()}
            stack.enter_context(watching(modules, see))
            if sample.places:
                decoder = self._model.get_decoder()
                stack.enter_context(
                    decoder.register_forward_pre_hook(see_embeddings, with_kwargs=True)
                )
            (self._decode if sample.ids else self._call)(sample, recording)

    def _call(self, sample: Sample, recording: Recording) -> None:
        inputs = {name: torch.from_numpy(array) for name, array in sample.feeds.items()}
        options = {"use_cache": False} if "use_cache" in self._parameters else {}
        for name, tensor in FlatModule(self._model, inputs | options).evaluate(inputs).items():
            recording.outputs[name].append(tensor.numpy())

    def _decode(self, sample: Sample, recording: Recording) -> None:
        given, cache = self._images(sample) if sample.places else {}, None
        for step in sample.steps():
            ids = torch.tensor([list(sample.ids[step])])
            result = self._model(input_ids=ids, past_key_values=cache, use_cache=True, **given)
            given, cache = {}, result.past_key_values
            recording.outputs[LOGITS].append(result.logits.numpy())

    def _images(self, sample: Sample) -> dict[str, Any]:
        """All passes at once: tiles follow one another on axis 1, and patches on axis 0."""
        axis = 0 if "grid_thw" in sample.passes[0] else 1
        inputs = {
            name.replace("grid_thw", "image_grid_thw"): torch.from_numpy(
                np.concatenate([feeds[name] for feeds in sample.passes], axis)
            )
            for name in sample.passes[0]
        }
        if "mm_token_type_ids" in self._parameters:
            kinds = np.isin(np.arange(sample.prefill), sample.places)
            inputs["mm_token_type_ids"] = torch.from_numpy(kinds[None]).int()
        return inputs

    def _find(self, name: str) -> str | None:
        """transformers may nest a checkpoint's module deeper: model.language_model.layers.0."""
        if name in self._modules:
            return name
        wanted = name.split(".")
        found = [
            own
            for own in self._modules
            if own.split(".")[-2:] == wanted[-2:] and _in_order(wanted, iter(own.split(".")))
        ]
        return found[0] if len(found) == 1 else None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with torch.no_grad(), silenced():
                yield
        except ModelkilnError:
            raise
        except Exception as error:
            raise InputError(
                f"{self._folder} fails in transformers on these inputs ({one_line(error)}). "
                "Check that it is this model's source."
            ) from error


def _in_order(wanted: list[str], parts: Iterator[str]) -> bool:
    return all(part in parts for part in wanted)
