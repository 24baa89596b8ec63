"""Adapters that PEFT wrote, in native engines, against PEFT itself."""

import functools
import json
import shutil
import warnings

import numpy as np
import pytest
from export_reference import TOLERANCE, write_tiny
from served import COMPLETIONS, serving

from modelkiln.contract.errors import InputError, LimitError, UnsupportedError
from modelkiln.engine import Engine, build
from modelkiln.export import export
from modelkiln.quantize import quantize

pytestmark = pytest.mark.torch

IDS = np.random.default_rng(0).integers(3, 500, 24).tolist()
ALL = {"target_modules": "all-linear"}
LLAMA = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
MODELS = {
    "llama": ("llama", {"attention_bias": True, "intermediate_size": 100, "vocab_size": 509}),
    "deeper": ("llama", {"attention_bias": True, "intermediate_size": 100, "num_hidden_layers": 3}),
    "phi3": ("phi3", {}),
    "gpt2": ("gpt2", {}),
    "granite": ("granite", {"residual_multiplier": 0.4, "logits_scaling": 8.0}),
}


class Workshop:
    """Makes each checkpoint and engine once."""

    def __init__(self, factory):
        self._factory = factory
        self.checkpoint, self.bundle = map(functools.cache, (self.checkpoint, self.bundle))
        self.engine = functools.cache(self.engine)

    def checkpoint(self, model):
        family, settings = MODELS[model]
        return write_tiny(self._factory.mktemp(model), family, **settings)

    def bundle(self, model):
        return export(self.checkpoint(model), self._factory.mktemp("bundle") / model).path

    def engine(self, model, mode="fp32"):
        if mode != "fp32":
            quantize(self.bundle(model), self.bundle(model), mode=mode)
        folder = self._factory.mktemp("engine") / mode
        exact = {"activations": "float", "kv_dtype": "fp32"}
        return build(self.bundle(model), folder, mode=mode, max_lora_rank=16, **exact)

    def adapter(self, model, seed=0, dtype="float32", **settings):
        """The folder of an adapter with random weights, and PEFT's model with it."""
        import peft
        import torch
        import transformers

        torch.manual_seed(seed)
        base = transformers.AutoModelForCausalLM.from_pretrained(self.checkpoint(model))
        folder = self._factory.mktemp("adapter")
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            config = peft.LoraConfig(task_type="CAUSAL_LM", **{"r": 6, "lora_alpha": 9} | settings)
            adapted = peft.get_peft_model(base, config).eval()
            for name, parameter in adapted.named_parameters():
                if "lora_B" in name:
                    parameter.normal_(0, 0.2)
                elif "magnitude" in name:
                    parameter.mul_(torch.empty_like(parameter).uniform_(0.7, 1.3))
                if "lora_" in name:
                    parameter.data = parameter.data.to(getattr(torch, dtype))
            adapted.save_pretrained(folder)
        return folder, adapted.float()


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return Workshop(tmp_path_factory)


@pytest.fixture
def llama(shop):
    with Engine.load(shop.engine("llama"), threads=2) as engine:
        yield engine


def peft_logits(model):
    import torch

    with torch.no_grad():
        return model(torch.tensor([IDS])).logits[0].numpy()


def error(found, expected):
    return np.abs(found - expected).max() / np.abs(expected).max()


CASES = {
    "all linears": ("llama", ALL),
    "q and v": ("llama", {"target_modules": ["q_proj", "v_proj"], "r": 16}),
    "one layer's up": ("llama", {"target_modules": ["up_proj"], "layers_to_transform": [1]}),
    "a whole name beside a layer": (
        "llama",
        {"target_modules": ["q_proj", "lm_head"], "layers_to_transform": 0},
    ),
    "excluded": ("llama", {"target_modules": r".*\.mlp\..*_proj", "exclude_modules": ["up_proj"]}),
    "rsLoRA": ("llama", ALL | {"use_rslora": True}),
    "patterns": (
        "llama",
        ALL
        | {"rank_pattern": {"k_proj": 1, r"layers\.1\.mlp\.gate_proj": 13}}
        | {"alpha_pattern": {r"^model\.layers\.0\..*": 2, "v_proj": 20}, "use_rslora": True},
    ),
    "bf16": ("llama", ALL | {"dtype": "bfloat16"}),
    "head": ("llama", {"target_modules": ["lm_head", "o_proj"]}),
    "DoRA": ("llama", ALL | {"use_dora": True}),
    "fused": ("phi3", ALL),
    "fused DoRA": ("phi3", ALL | {"use_dora": True}),
    "Conv1D and a tied head": ("gpt2", {"target_modules": ["c_attn", "c_fc", "c_proj", "lm_head"]}),
    "Conv1D DoRA": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "multipliers": ("granite", {"target_modules": [*LLAMA, "lm_head"]}),
}


def slow_unless_llama(model, *values, **named):
    """Each other model costs an export and a build."""
    return pytest.param(model, *values, marks=[] if model == "llama" else pytest.mark.slow, **named)


@pytest.mark.parametrize(
    ("model", "settings"), [slow_unless_llama(*case, id=name) for name, case in CASES.items()]
)
def test_logits_match_peft(shop, model, settings):
    folder, adapted = shop.adapter(model, **settings)
    expected = peft_logits(adapted)
    with Engine.load(shop.engine(model), threads=2) as engine:
        plain = engine.logits(IDS)
        engine.load_adapter("a", folder)

        assert error(engine.logits(IDS, adapter="a"), expected) < TOLERANCE
        assert error(plain, expected) > 100 * TOLERANCE
        np.testing.assert_array_equal(engine.logits(IDS), plain)


@COMPLETIONS
def test_a_server_has_each_adapter_as_a_model_that_matches_peft(shop):
    made = {
        name: shop.adapter("llama", **CASES[name][1]) for name in ("rsLoRA", "patterns", "DoRA")
    }
    flags = [f"--adapter={name}={folder}" for name, (folder, _) in made.items()]
    prompts = [IDS[:count] for count in range(1, len(IDS) + 1)]
    with serving(shop.engine("llama"), *flags) as server:
        for name, (_, adapted) in made.items():
            found = server.strict.completions.create(
                model=name, prompt=prompts, max_tokens=1, temperature=0, logprobs=0
            )
            logits = peft_logits(adapted)
            expected = logits.max(-1) - np.log(np.exp(logits).sum(-1))
            scores = [choice.logprobs.token_logprobs[0] for choice in found.choices]
            assert error(np.array(scores), expected) < TOLERANCE


@pytest.mark.parametrize(
    ("model", "dora"),
    [slow_unless_llama(*case) for case in [("llama", False), ("phi3", True), ("gpt2", False)]],
)
def test_over_folded_4_bit_weights_an_adapter_adds_no_error_of_its_own(shop, model, dora):
    """PEFT gets the rounded weights, with the folds taken out as docs/quantize.md describes."""
    import torch
    from lora_weights import rounded_weights

    targets = ["c_attn", "c_fc", "c_proj"] if model == "gpt2" else "all-linear"
    folder, adapted = shop.adapter(model, target_modules=targets, use_dora=dora)
    built = shop.engine(model, "q4")
    weights, folded = rounded_weights(shop.bundle(model) / "onnx" / "model_q4.onnx")
    assert folded
    with torch.no_grad():
        for name, values in weights.items():
            module = adapted.base_model.model.get_submodule(name)
            conv = model == "gpt2" and name != "lm_head" and not name.endswith(("wte", "wpe"))
            module.weight.copy_(torch.from_numpy(values.T if conv else values))

    with Engine.load(built, threads=2) as engine:
        engine.load_adapter("a", folder)
        # The engine keeps an adapter of quantized weights in fp16.
        assert error(engine.logits(IDS, adapter="a"), peft_logits(adapted)) < 5e-3


def test_a_saved_head_is_recognised_through_rounding_and_another_is_refused(shop, tmp_path):
    from safetensors.numpy import load_file, save_file

    folder, _ = shop.adapter("llama", target_modules=["lm_head"])
    path = shutil.copytree(folder, tmp_path / "changed") / "adapter_model.safetensors"
    tensors = load_file(path)
    tensors["base_model.model.lm_head.base_layer.weight"][:20] = 0
    save_file(tensors, path)
    with Engine.load(shop.engine("llama", "q4"), threads=1) as engine:
        engine.load_adapter("a", folder)
        with pytest.raises(InputError, match="weights for lm_head that are not this engine's"):
            engine.load_adapter("a", path.parent)


def test_adapters_share_a_batch_and_a_request_outlives_its_adapter(shop):
    first, second, third = (shop.adapter("llama", seed, r=2 + seed, **ALL)[0] for seed in range(3))
    options = {"max_tokens": 12, "ignore_eos": True, "temperature": 0}

    def cold(folder):
        with Engine.load(shop.engine("llama", "q4"), threads=1) as engine:
            if folder:
                engine.load_adapter("x", folder)
            return engine.generate(2 * IDS, adapter=folder and "x", **options).token_ids

    expected = [cold(folder) for folder in (first, second, None, third)]
    assert len(set(map(tuple, expected))) == 4
    with Engine.load(shop.engine("llama", "q4"), threads=2) as engine:
        engine.load_adapter("a", first)
        engine.load_adapter("b", second)
        streams = [engine.stream(2 * IDS, adapter=name, **options) for name in ("a", "b", None)]
        found = [list(next(stream).token_ids) for stream in streams]
        engine.unload_adapter("b")
        engine.load_adapter("a", third)
        streams.append(engine.stream(2 * IDS, adapter="a", **options))
        found.append([])
        for tokens, stream in zip(found, streams, strict=True):
            tokens += [token for piece in stream for token in piece.token_ids]

        assert found == expected
        assert engine.adapters == ["a"]
        with pytest.raises(InputError, match=r"No adapter called 'b' is loaded\. Loaded: 'a'"):
            engine.generate(IDS, adapter="b")


REFUSED = {
    "modules_to_save": ({"modules_to_save": ["lm_head"]}, "sets modules_to_save"),
    "embedding": ({"target_modules": ["embed_tokens"]}, r"embed_tokens\.lora_embedding_A"),
    "bias": ({"bias": "all"}, "sets bias to 'all'"),
    "lora_bias": ({"lora_bias": True}, "sets lora_bias"),
    "PiSSA": ({"init_lora_weights": "pissa"}, "sets init_lora_weights to 'pissa'"),
    "new tokens": ({"trainable_token_indices": [3]}, "sets trainable_token_indices"),
    "repeated layers": ({"layer_replication": [[0, 2], [1, 2]]}, "sets layer_replication"),
}


@pytest.mark.parametrize(("settings", "message"), REFUSED.values(), ids=REFUSED)
def test_what_an_engine_cannot_apply_is_refused_by_name(shop, llama, settings, message):
    folder, _ = shop.adapter("llama", **{"target_modules": ["q_proj"]} | settings)
    with pytest.raises(UnsupportedError, match=message):
        llama.load_adapter("a", folder)
    assert llama.adapters == []


def test_a_rank_over_the_limit_is_refused_with_both_numbers(shop, llama):
    folder, _ = shop.adapter("llama", rank_pattern={"v_proj": 17}, **ALL)
    with pytest.raises(LimitError, match=r"rank 17 \(in .*v_proj\).* max_lora_rank is 16"):
        llama.load_adapter("a", folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trained_on", "loaded_in", "message"),
    [
        ("granite", "llama", r"down_proj has 128 inputs and 64 outputs, but .* 100 and 64"),
        ("deeper", "llama", r"layers\.2\..* not among the 15 linears in the 2 layers"),
        ("llama", "deeper", r"targets model\.layers\.2\..* it has 2 layers, and this engine 3"),
        ("gpt2", "llama", r"c_attn, which is not among"),
    ],
)
def test_an_adapter_for_another_model_is_refused(shop, trained_on, loaded_in, message):
    targets = ["c_attn"] if trained_on == "gpt2" else LLAMA
    folder, _ = shop.adapter(trained_on, target_modules=targets)
    engine = Engine.load(shop.engine(loaded_in), threads=1)
    with engine, pytest.raises(InputError, match=message):
        engine.load_adapter("a", folder)


def test_an_adapter_saved_under_an_older_wrapping_of_the_decoder_fits(shop, llama, tmp_path):
    from safetensors.numpy import load_file, save_file

    folder, adapted = shop.adapter("llama", target_modules=LLAMA)
    path = shutil.copytree(folder, tmp_path / "old") / "adapter_model.safetensors"
    tensors = load_file(path).items()
    save_file({k.replace(".layers", ".language_model.layers"): v for k, v in tensors}, path)
    config = path.with_name("adapter_config.json")
    kept = ("peft_type", "r", "lora_alpha", "target_modules")
    config.write_text(json.dumps({key: json.loads(config.read_text())[key] for key in kept}))

    llama.load_adapter("a", path.parent)

    assert error(llama.logits(IDS, adapter="a"), peft_logits(adapted)) < TOLERANCE
