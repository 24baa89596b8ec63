"""Config files in the spellings of published checkpoints, on tiny models, have parity.

Each entry has a release's keys but for sizes and token ids. Windows, trained lengths and the lists
that go by layer or by pair are cut down, so that 40 tokens through two layers reach them.
"""

import json

import pytest
from export_reference import TINY, TOLERANCE, distance, write_tiny

from modelkiln.export import export

pytestmark = pytest.mark.torch

COMMON = {"attention_dropout": 0.0, "use_cache": True, "torch_dtype": "bfloat16"}
TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
FACTORS = {"short_factor": [1, 1.05, 1.1, 1.5, 2, 2, 2, 2.8], "long_factor": [*range(1, 65, 8)]}


def named(name, **settings):
    return {"architectures": [f"{name}ForCausalLM"], "model_type": name.lower()} | settings


PHI3 = named(
    "Phi3",
    auto_map={
        "AutoConfig": "configuration_phi3.Phi3Config",
        "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM",
    },
    attention_bias=False,
    embd_pdrop=0.0,
    resid_pdrop=0.0,
    hidden_act="silu",
    max_position_embeddings=131_072,
    original_max_position_embeddings=32,
    rms_norm_eps=1e-5,
    rope_theta=10000.0,
    sliding_window=262_144,
    tie_word_embeddings=False,
)
GEMMA = named("Gemma", attention_bias=False, head_dim=16, rope_theta=10000.0)
GEMMA3 = GEMMA | named(
    "Gemma3",
    model_type="gemma3_text",
    attn_logit_softcapping=None,
    final_logit_softcapping=None,
    hidden_activation="gelu_pytorch_tanh",
    query_pre_attn_scalar=16,
    rope_local_base_freq=10000,
    rope_theta=1000000,
    sliding_window=8,
)

PUBLISHED = {
    "Phi-3-mini-4k": PHI3
    | {"max_position_embeddings": 64, "original_max_position_embeddings": 64}
    | {"rope_scaling": None, "sliding_window": 7},
    "Phi-3-mini-128k": PHI3 | {"rope_scaling": FACTORS | {"type": "su"}},
    "Phi-3.5-mini": PHI3 | {"rope_scaling": FACTORS | {"type": "longrope"}},
    "Phi-4-mini": PHI3
    | {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False, "mlp_bias": False}
    | {"partial_rotary_factor": 0.75, "tie_word_embeddings": True}
    | {"rope_scaling": {key: value[:6] for key, value in FACTORS.items()} | {"type": "longrope"}},
    "gemma": GEMMA | {"hidden_act": "gelu", "rope_scaling": None},
    "gemma, saved again": GEMMA | {"hidden_act": "gelu", "hidden_activation": None},
    "gemma-1.1": GEMMA | {"hidden_act": "gelu", "hidden_activation": "gelu_pytorch_tanh"},
    "gemma-2": GEMMA
    | named(
        "Gemma2",
        attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0,
        cache_implementation="hybrid",
        hidden_act="gelu_pytorch_tanh",
        hidden_activation="gelu_pytorch_tanh",
        query_pre_attn_scalar=16,
        sliding_window=8,
        sliding_window_size=8,
    ),
    "gemma-3": GEMMA3
    | {"cache_implementation": "hybrid", "sliding_window_pattern": 2}
    | {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
    "gemma-3-270m": GEMMA3
    | {"_sliding_window_pattern": 6, "layer_types": ["sliding_attention", "full_attention"]}
    | {"rope_scaling": None, "use_bidirectional_attention": False},
    "SmolLM3": named(
        "SmolLM3",
        layer_types=["full_attention"] * 2,
        max_window_layers=28,
        no_rope_layer_interval=4,
        no_rope_layers=[1, 0],
        pretraining_tp=2,
        rope_scaling=None,
        rope_theta=5000000.0,
        sliding_window=None,
        use_sliding_window=False,
    ),
    "granite-3.3": named(
        "Granite",
        attention_multiplier=0.015625,
        embedding_multiplier=12.0,
        logits_scaling=8.0,
        residual_multiplier=0.22,
        rms_norm_eps=1e-5,
        rope_scaling=None,
        rope_theta=10000000.0,
        tie_word_embeddings=True,
    ),
    "OLMo-2": named("Olmo2", attention_bias=False, rms_norm_eps=1e-6, rope_theta=500000),
}


@pytest.mark.parametrize("release", PUBLISHED)
def test_published_spelling(tmp_path, release):
    config = TINY | COMMON | TOKENS | PUBLISHED[release]
    shapes = {key: config[key] for key in ("tie_word_embeddings", "head_dim") if key in config}
    checkpoint = write_tiny(tmp_path / "checkpoint", config["model_type"], **shapes)
    (checkpoint / "config.json").write_text(json.dumps(config))
    assert distance(checkpoint, export(checkpoint, tmp_path / "bundle")) < TOLERANCE
