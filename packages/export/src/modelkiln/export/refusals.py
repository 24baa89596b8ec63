"""Config keys that would make the exported model compute something else than the checkpoint."""

from modelkiln.export.architecture import Decoder
from modelkiln.export.config import Config

# Keys that change the maths in some decoder, each with the values that change nothing (as null
# does). They are refused unless the family has read them.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "add_cross_attention": (False,),
    "alibi": (False,),
    "attention_chunk_size": (),
    "attention_multiplier": (),
    "attn_logit_softcapping": (0,),
    "clip_qkv": (),
    "dual_chunk_attention_config": (),
    "embedding_multiplier": (1,),
    "final_logit_softcapping": (0,),
    "hidden_activation": ("silu",),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "llama_4_scaling": (),
    "logit_scale": (1,),
    "logits_scaling": (1,),
    "no_rope_layers": ([],),
    "num_experts": (0, 1),
    "num_local_experts": (0, 1),
    "parallel_attn": (False,),
    "per_layer_config": ({},),
    "pruned_heads": ({},),
    "query_pre_attn_scalar": (),
    "residual_multiplier": (1,),
    "rope_interleaved": (False,),
    "rope_local_base_freq": (),
    "rope_traditional": (False,),
    "rotary_pct": (1,),
    "scale_depth": (),
    "scale_emb": (1,),
    "use_bidirectional_attention": (False,),
    "use_mrope": (False,),
    "use_parallel_residual": (False,),
    "use_qk_norm": (False,),
}

_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForVision2Seq")
# Code that official checkpoints still bring, though transformers has taken it over.
_ADOPTED_CODE = ("modeling_phi3.Phi3ForCausalLM",)


def refuse_other_kinds(config: Config) -> None:
    """Raise unless this is an unquantized text generator that runs on its family's own code."""
    for key in ("quantization_config", "quantization", "compression_config"):
        if config.get(key):
            raise config.unsupported(
                key, "Quantized checkpoints cannot be exported. Use the model it was made from."
            )
    classes = config.texts("architectures")
    if classes and not any(name.endswith(_GENERATORS) for name in classes):
        raise config.unsupported(
            "architectures", "Only text generators are built. Export it with --trace."
        )
    code = config.section("auto_map").get("AutoModelForCausalLM")
    if code and not str(code).endswith(_ADOPTED_CODE):
        raise config.unsupported(
            "auto_map",
            "The model brings its own code, which modelkiln does not run. If that code computes "
            "what the plain family does, remove the key.",
        )


def refuse_unread(config: Config, decoder: Decoder) -> None:
    """Raise for a key that matters and that the family did not honour."""
    for key in config.unread():
        if not _is_harmless(config, key, decoder):
            raise config.unsupported(
                key, f"That is not supported for {config.text('model_type')} models."
            )


def _is_harmless(config: Config, key: str, decoder: Decoder) -> bool:
    if key == "sliding_window":
        return config.integer(key) >= decoder.positions
    if key == "layer_types":
        return set(config.texts(key)) <= {"full_attention"}
    return key not in _NEUTRAL_VALUES or config.get(key) in _NEUTRAL_VALUES[key]
