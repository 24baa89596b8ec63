"""A random base and a random EAGLE-3 draft, from checkpoints to tokens.

The vocabulary is so small that even this draft's trees are often right.
"""

import errno
import json
import math
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from eagle_reference import Reference, write_draft
from export_reference import write_tiny
from safetensors.numpy import save_file

from modelkiln.contract import DamagedFileError, InputError, LimitError, OutputError
from modelkiln.contract.manifest import Manifest
from modelkiln.engine import Engine, build
from modelkiln.engine.speculation import verifier
from modelkiln.engine.speculation.drafter import ROOT
from modelkiln.engine.speculation.eagle import EagleDraft, EagleDrafter
from modelkiln.export import export
from modelkiln.quantize import quantize

pytestmark = pytest.mark.torch

VOCABULARY, LAYERS = 24, 8
PROMPT = [3, 14, 15, 9, 2, 6, 5, 3, 5, 8, 9, 7]
ROOM = {"max_kv_cache_capacity": 128}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eagle")
    write_tiny(folder / "model", vocab_size=VOCABULARY, num_hidden_layers=LAYERS, eos_token_id=None)
    export(folder / "model", folder / "base")
    export(write_draft(folder / "head"), folder / "draft")
    build(folder / "base", folder / "engine", eagle_base=True, **ROOM)
    build(folder / "draft", folder / "engine", eagle_draft=True, **ROOM)
    return folder


@pytest.fixture(scope="module")
def model(work):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(work / "model").requires_grad_(False)


@pytest.fixture
def engine(work, tmp_path):
    """A copy that the test may change."""
    return shutil.copytree(work / "engine", tmp_path / "engine")


def files(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize(
    ("settings", "layers", "dialect"),
    [
        ({}, [2, 4, 5], "onnxruntime"),
        (
            {"eagle_aux_hidden_state_layer_ids": [7, 0, 3], "sliding_window": 5},
            [7, 0, 3],
            "standard",
        ),
    ],
)
def test_trees_hold_the_likeliest_paths_of_the_plain_reading(
    model, engine, tmp_path, monkeypatch, settings, layers, dialect
):
    import torch

    head = write_draft(tmp_path / "head", **settings)
    build(export(head, tmp_path / "draft", dialect=dialect), engine, eagle_draft=True, **ROOM)
    trees, propose = [], EagleDraft.propose

    def recorded(draft, budget):
        trees.append((list(draft._tokens), budget, propose(draft, budget)))
        return trees[-1][2]

    monkeypatch.setattr(EagleDraft, "propose", recorded)
    with Engine.load(engine, threads=1, tree_size=11) as loaded:
        # The later prompts find part of their keys in the draft's cache.
        for prompt in (PROMPT, [*PROMPT[:-3], 1, 1], PROMPT[:4]):
            loaded.generate(prompt, max_tokens=8, temperature=0)
    reference, table, depths = Reference(head), model.get_input_embeddings().weight, set()
    for tokens, budget, nodes in (tree for tree in trees if tree[1].depth > 3):
        states = model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        taps = torch.cat([states[layer][0] for layer in layers], -1)
        frontier, expected = {(): 1.0}, {}
        while len(expected) <= budget.nodes:  # best first, over every token
            path = max(frontier, key=frontier.get)
            expected[path] = frontier.pop(path)
            if len(path) == budget.depth:
                continue
            shares = reference.along(taps, table[[*tokens[1:], *path]])[-1].softmax(-1).tolist()
            for token, share in zip(reference.token_ids, shares, strict=True):
                frontier[*path, token] = expected[path] * share
        paths = {ROOT: ()}
        for place, node in enumerate(nodes):
            paths[place] = (*paths[node.parent], node.token)
        found = {paths[place]: node.chance for place, node in enumerate(nodes)}
        assert found | {(): 1.0} == pytest.approx(expected, rel=1e-3)
        depths |= set(map(len, found))
    assert max(depths) >= 3


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "olmo2", "granite"])
def test_the_taps_are_the_layers_inputs_in_other_families(work, tmp_path, monkeypatch, family):
    import torch
    import transformers

    settings = {"vocab_size": VOCABULARY, "num_hidden_layers": 4}
    base = export(write_tiny(tmp_path / "model", family, **settings), tmp_path / "base")
    build(base, tmp_path / "engine", eagle_base=True, **ROOM)
    build(work / "draft", tmp_path / "engine", eagle_draft=True, **ROOM)
    seen = []
    monkeypatch.setattr(EagleDraft, "propose", lambda d, _: seen.append(d._states(0, 12)) or [])
    with Engine.load(tmp_path / "engine", threads=1, tree_size=4) as engine:
        engine.generate(PROMPT, max_tokens=3, ignore_eos=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", attn_implementation="eager"
    ).requires_grad_(False)
    states = model(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states
    expected = torch.cat([states[layer][0] for layer in (1, 2, 2)], -1).numpy()  # lowest first
    assert abs(seen[0] - expected).max() < 1e-4 * abs(expected).max()


@pytest.mark.parametrize("mode", ["fp32", "q4", "fp16"])
def test_greedy_output_is_that_of_plain_decoding(work, tmp_path, mode):
    for name in ("base", "draft"):
        bundle = work / name if mode == "fp32" else quantize(work / name, tmp_path / name, mode)
        build(bundle, tmp_path / "engine", mode=mode, **{f"eagle_{name}": True}, **ROOM)
    prompts = [PROMPT, [1], PROMPT * 6, PROMPT[::-1], PROMPT * 6]  # more than a batch
    settings = {"max_tokens": 70, "temperature": 0}
    with Engine.load(tmp_path / "engine", threads=1, speculation="none") as plain:
        expected = [plain.generate(prompt, **settings).token_ids for prompt in prompts]
    with Engine.load(tmp_path / "engine", threads=1, tree_size=60) as engine:
        streams = [engine.stream(prompt, **settings) for prompt in prompts]
        found = [[token for piece in stream for token in piece.token_ids] for stream in streams]
    assert found == expected
    assert len(found[2]) < 70  # the cache's end fell inside a draft
    rates = [stream.acceptance.tokens_per_verification for stream in streams]
    assert sum(rates) / len(rates) > 1.2, rates


def test_adapters_cached_prefixes_and_eos_inside_a_draft(work, engine, tmp_path, monkeypatch):
    adapter, random = tmp_path / "adapter", np.random.default_rng(0)
    adapter.mkdir()
    name = "base_model.model.model.layers.1.self_attn.o_proj.lora_{}.weight"
    shapes = {name.format("A"): (4, 64), name.format("B"): (64, 4)}
    tensors = {key: np.float32(random.normal(0, 0.3, shape)) for key, shape in shapes.items()}
    save_file(tensors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 4}')
    model = shutil.copytree(work / "model", tmp_path / "model")
    (model / "generation_config.json").write_text('{"eos_token_id": 8}')
    build(export(model, tmp_path / "base"), engine, eagle_base=True, max_lora_rank=4, **ROOM)
    right, follow = set(), verifier.follow

    def recorded(nodes, *sampled):
        path = list(follow(nodes, *sampled))
        right.update(nodes[place].token for place in path)
        return path

    def answers(**options):
        with Engine.load(engine, threads=1, **options) as loaded:
            loaded.load_adapter("a", adapter)
            streams = [
                loaded.stream(PROMPT * 6, adapter=name, seed=seed, temperature=1, max_tokens=20)
                for seed in range(10)
                for name in (None, "a")
            ]
            found = [[t for piece in each for t in piece.token_ids] for each in streams]
            return found, loaded.generate(PROMPT * 6, adapter="a", max_tokens=1).cached_tokens

    expected, _ = answers(speculation="none", prefix_cache=False)
    monkeypatch.setattr(verifier, "follow", recorded)
    found, cached = answers(tree_size=30)
    assert found == expected
    assert found[::2] != found[1::2]
    assert cached and 8 in right and min(map(len, found)) < 20


def test_sampled_output_keeps_the_targets_distribution(work, model):
    import torch

    draws, settings = 800, {"max_tokens": 4, "temperature": 0.7}
    with Engine.load(work / "engine", threads=1, tree_size=8) as engine:
        answers = [engine.generate(PROMPT[:2], seed=seed, **settings) for seed in range(draws)]
    assert sum(answer.acceptance.accepted for answer in answers) > draws / 5
    # Each token that a verification gave, against the target's shares after the tokens before it.
    texts = torch.tensor([PROMPT[:2] + answer.token_ids for answer in answers])
    shares = (model(texts).logits[:, 2:-1].double() / 0.7).softmax(-1).flatten(0, 1)
    tokens = texts[:, 3:].flatten()
    counts = Counter(tokens.tolist())
    spread = (shares * (1 - shares)).sum(0)
    squares = sum((counts[t] - shares[:, t].sum()) ** 2 / spread[t] for t in range(VOCABULARY))
    assert squares < 60  # chi-squared of 24 terms passes this once in 10,000
    # Accepting too readily would favour the draft's tokens, whatever the target thinks of them.
    logs = shares.log()
    mean = (shares * logs).sum(1)
    variance = ((shares * logs**2).sum(1) - mean**2).sum()
    assert abs((logs[range(len(tokens)), tokens] - mean).sum()) < 4 * math.sqrt(variance)


def test_either_order_gives_one_folder_and_a_role_keeps_the_other(work, engine, tmp_path):
    other = tmp_path / "other"
    build(work / "draft", other, eagle_draft=True, **ROOM)
    with pytest.raises(InputError, match="draft"):
        Engine.load(other)
    build(work / "base", other, eagle_base=True, **ROOM)
    first, second = files(engine), files(other)
    assert first.keys() == second.keys()
    for name in first:
        parse = json.loads if name.suffix == ".json" else bytes
        assert parse(first[name]) == parse(second[name])
    build(work / "base", other, eagle_base=True, kv_dtype="int8", **ROOM)
    assert files(other / "eagle") == files(engine / "eagle")


@pytest.mark.parametrize(
    ("settings", "limits", "words"),
    [
        ({"hidden_size": 32}, {}, "hidden size is 32, and this base's is 64"),
        ({"vocab_size": 30}, {}, "vocabulary is 30, and this base's is 24"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 4, 8]}, {}, r"\[2, 4, 8\].* 0 to 7"),
        ({}, {"max_batch_size": 2}, "max_batch_size is 2, and the base's is 4"),
        ({}, {"max_kv_cache_capacity": 64}, "capacity is 64, and the base's is 128"),
        ({}, {"max_verify_tree_size": 9}, "where it is 60.* given 9"),
        ({}, {"max_lora_rank": 4}, "takes no adapters"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused(engine, tmp_path, settings, limits, words):
    before = files(engine)
    draft = export(write_draft(tmp_path / "head", **settings), tmp_path / "draft")
    with pytest.raises(InputError, match=words):
        build(draft, engine, eagle_draft=True, **ROOM | limits)
    assert files(engine) == before


def test_roles_and_damage_are_refused(work, engine, tmp_path):
    with pytest.raises(InputError, match="is not an EAGLE draft"):
        build(work / "base", tmp_path / "new", eagle_draft=True)
    with pytest.raises(InputError, match="--eagle-draft"):
        build(work / "draft", tmp_path / "new")
    weights = engine / "eagle/weights.bin"
    weights.write_bytes(weights.read_bytes()[::-1])
    with pytest.raises(DamagedFileError, match=r"eagle/weights\.bin has changed"):
        Engine.load(engine)


@pytest.mark.parametrize("role", ["base", "draft"])
def test_a_build_that_fails_keeps_both_roles(work, engine, monkeypatch, role):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = files(engine)
    monkeypatch.setattr(Manifest, "write", full)
    with pytest.raises(OutputError, match="No space"):
        build(work / role, engine, kv_dtype="int8", **{f"eagle_{role}": True}, **ROOM)
    assert files(engine) == before


def test_run_starts_without_the_drafts_code():
    code = "import sys, modelkiln.cli.run, modelkiln.cli.engines; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in modules if "eagle" in name] == []


def test_tree_sizes_are_enforced(work, tmp_path, monkeypatch):
    folder, sizes, step = tmp_path / "engine", set(), EagleDrafter.step
    build(work / "base", folder, eagle_base=True, max_verify_tree_size=20, **ROOM)
    build(work / "draft", folder, eagle_draft=True, max_draft_tree_size=3, **ROOM)
    with pytest.raises(LimitError, match=r"21.* 20"):
        Engine.load(folder, tree_size=21)

    def counted(drafter, rows, *arguments):
        sizes.add(len(rows))
        return step(drafter, rows, *arguments)

    monkeypatch.setattr(EagleDrafter, "step", counted)
    with Engine.load(folder, threads=1, tree_size=20) as engine:
        counts = engine.generate(PROMPT, max_tokens=20, temperature=0).acceptance
    assert max(sizes) == 3
    assert 10 * counts.verifications < counts.drafted <= 19 * counts.verifications
