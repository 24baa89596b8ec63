"""Config keys that would make the exported model compute something else than the checkpoint."""

from modelkiln.export.architecture import Decoder
from modelkiln.export.config import Config

# Keys that change the maths in some decoder, each with the values that change nothing (as null
# does). Unless the family has read them, the first are refused: transformers acts on them in
# shared code, or they call for other tensors.
_REFUSED: dict[str, tuple[object, ...]] = {
    "add_cross_attention": (False,),
    "attention_chunk_size": (),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "num_experts": (0, 1),
    "num_local_experts": (0, 1),
    "per_layer_config": ({},),
    "pruned_heads": ({},),
    "use_bidirectional_attention": (False,),
    # These mark a checkpoint for a runtime that computes something else than transformers.
    "alibi": (False,),
    "rope_interleaved": (False,),
    "rope_traditional": (False,),
}
# transformers reads these only in the families that have them. The others pass over them, aloud.
_FOREIGN: dict[str, tuple[object, ...]] = {
    "attention_multiplier": (),
    "attn_logit_softcapping": (0,),
    "clip_qkv": (),
    "dual_chunk_attention_config": (),
    "embedding_multiplier": (1,),
    "final_logit_softcapping": (0,),
    "hidden_activation": ("silu",),
    "llama_4_scaling": (),
    "logit_scale": (1,),
    "logits_scaling": (1,),
    "no_rope_layers": ([],),
    "parallel_attn": (False,),
    "query_pre_attn_scalar": (),
    "residual_multiplier": (1,),
    "rope_local_base_freq": (),
    "rotary_pct": (1,),
    "scale_depth": (),
    "scale_emb": (1,),
    "use_mrope": (False,),
    "use_parallel_residual": (False,),
    "use_qk_norm": (False,),
}

_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForVision2Seq")
# Code that official checkpoints still bring, though transformers has taken it over.
_ADOPTED_CODE = ("modeling_phi3.Phi3ForCausalLM",)


def is_draft(config: Config) -> bool:
    """Whether it is an EAGLE-3 draft's, which may call itself a plain Llama."""
    named = f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
    return "eagle3" in named or config.get("draft_vocab_size") is not None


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
    family = config.text("model_type")
    for key in config.unread():
        if _asks_for_a_window(config, key, decoder):
            raise config.unsupported(
                key,
                f"{family} models have no window. transformers attends past it in a prompt but "
                "trims its cache to it, so there is no one result to match. Remove the key, or "
                "use a model_type that has windows, such as mistral.",
            )
        if key in _REFUSED and config.get(key) not in _REFUSED[key]:
            raise config.unsupported(key, f"That is not supported for {family} models.")
        if key in _FOREIGN and config.get(key) not in _FOREIGN[key]:
            config.pass_over(key)


def _asks_for_a_window(config: Config, key: str, decoder: Decoder) -> bool:
    kinds = set(config.texts("layer_types")) if key in ("sliding_window", "layer_types") else set()
    if key == "sliding_window":
        return kinds != {"full_attention"} and config.integer(key) < decoder.positions
    return bool(kinds - {"full_attention"})
