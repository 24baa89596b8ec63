"""A plan's operations in words."""

from modelkiln.engine.plan import Op


def label(op: Op) -> str:
    """The kind, and the last part of each module's name: "linear q_proj+k_proj+v_proj"."""
    leaves = dict.fromkeys(module.rpartition(".")[2] for module in op.modules if module)
    return f"{op.kind} {'+'.join(leaves)}".strip()


def describe(op: Op) -> str:
    """One line with the operation's weights and all that was fused into it."""
    words = [label(op)]
    if op.weight and op.kind in ("embed", "position", "linear"):
        words.append(f"{op.weight.label} [{op.weight.rows}, {op.weight.columns}]")
    if op.kind == "attention" and op.a and op.b:
        heads, kv_heads = (view.width // op.head_size for view in (op.a, op.b))
        words.append(f"{heads} heads of {op.head_size} on {kv_heads}")
    linear = op.kind == "linear"
    fused = {
        "norm": linear and op.norm,
        "int8 input": op.int8_input,
        "bias": linear and op.bias,
        "gated " * op.gated + op.activation: op.activation != "identity",
        f"window {op.window}": op.window,
        f"cap {op.cap:g}": op.cap,
        "residual": op.kind in ("linear", "norm") and op.b,
    }
    return ", ".join([*words, *(name for name, present in fused.items() if present)])
