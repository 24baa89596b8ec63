"""The flags of `llm_build`, the memory that limits call for, and `inspect`."""

import json
import re
import shutil
import sys

import pytest
from engine_graphs import decoder, plan_of, tokens
from engine_scripts import run_python
from usual_graphs import command

from modelkiln.contract import DamagedFileError, InputError, LimitError
from modelkiln.engine import Engine, build, footprint
from modelkiln.engine.backends import build_engine
from modelkiln.engine.commands import llm_build
from modelkiln.engine.request import Request

LIMITS = {
    "--maxInputLen": ("max_input_len", 20),
    "--maxKVCacheCapacity": ("max_kv_cache_capacity", 30),
    "--maxBatchSize": ("max_batch_size", 2),
    "--maxLoraRank": ("max_lora_rank", 0),
    "--maxVerifyTreeSize": ("max_verify_tree_size", 9),
    "--maxDraftTreeSize": ("max_draft_tree_size", 7),
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    graph = decoder(head_size=32, positions=8192)
    return graph.save(tmp_path_factory.mktemp("limits"), config={"vocab_size": 200})


@pytest.fixture
def machine(monkeypatch):
    return lambda size: monkeypatch.setattr(footprint, "memory_budget", lambda: size)


def inspected(folder):
    return json.loads(command("inspect", folder, "--json").stdout)


def test_both_spellings_record_the_limits_which_then_hold(bundle, tmp_path, monkeypatch, capsys):
    camel = [str(word) for flag, (_, value) in LIMITS.items() for word in (flag, value)]
    kebab = [word for name, n in LIMITS.values() for word in (f"--{name.replace('_', '-')}", n)]
    command("build", "--onnx-dir", bundle, "--engine-dir", tmp_path / "a", *kebab)
    places = [f"--onnxDir={bundle}", "--engineDir", str(tmp_path / "b")]
    monkeypatch.setattr(sys, "argv", ["llm_build", *places, *camel])
    with pytest.raises(SystemExit, match="0"):
        llm_build()
    assert capsys.readouterr().out == f"{tmp_path / 'b'}\n"

    limits = dict(LIMITS.values())
    roles = {"eagle_base": False, "eagle_draft": False, "profiling_detailed": False}
    for folder in (tmp_path / "a", tmp_path / "b"):
        assert inspected(folder)["limits"] == limits
        config = json.loads((folder / "config.json").read_text())
        assert config == {"vocab_size": 200, "builder_config": limits | roles}
    assert "builder_config" not in (bundle / "config.json").read_text()
    with Engine.load(tmp_path / "b", threads=1) as engine:
        assert len(engine.generate(tokens(20)).token_ids) == 10
        with pytest.raises(LimitError, match=r"21 tokens.*at most 20"):
            engine.generate(tokens(21))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--maxInputLen 9 --maxKVCacheCapacity 8", "is 9, but a prompt must fit"),
        ("--eagleBase --eagleDraft", "one role"),
        ("--eagle-base --eagle-draft", "one role"),
        ("--maxLoraRank -1", "max_lora_rank must be a whole number from 0"),
        *((f"{flag} 0", f"{name} must be") for flag, (name, n) in LIMITS.items() if n),
        ("--maxVerifyTreeSize 999", "999, over the limit"),
        ("--backend onnxruntime --maxLoraRank 8", "max_lora_rank is for the native"),
        ("--backend native --provider cpu", "provider for the onnxruntime"),
        ("--backend native --so_library x.so", "so_library for the onnxruntime"),
    ],
)
def test_conflicts_are_refused_before_the_model_is_read(tmp_path, flags, message):
    places = ("--onnxDir", tmp_path / "absent", "--engineDir", tmp_path / "engine")
    assert message in command("build", *places, *flags.split(), status=2).stderr
    assert not list(tmp_path.iterdir())


def test_without_a_config_llm_build_refuses_and_build_warns(tmp_path, monkeypatch, capsys):
    bundle = decoder(layers=1).save(tmp_path / "bundle")
    places = ("--onnxDir", str(bundle), "--engineDir", str(tmp_path / "engine"))
    monkeypatch.setattr(sys, "argv", ["llm_build", *places])
    with pytest.raises(SystemExit, match="2"):
        llm_build()
    assert "has no config.json" in capsys.readouterr().err
    assert not (tmp_path / "engine").exists()
    assert "has no config.json" in command("build", *places).stderr


def test_a_folders_only_decoder_may_have_any_name(bundle, tmp_path):
    folder = shutil.copytree(bundle, tmp_path / "other")
    graph = next(folder.rglob("model.onnx"))
    graph = graph.rename(graph.with_name("my_llm.onnx"))
    assert inspected(build(folder, tmp_path / "engine"))["options"]["mode"] == "fp32"
    with pytest.raises(InputError, match="is a file"):
        build(graph, tmp_path / "engine")


def test_a_prompt_over_the_default_cache_is_refused(bundle, tmp_path):
    with pytest.raises(InputError, match=r"5,000.*4,096"):
        build(bundle, tmp_path / "engine", max_input_len=5000)


def test_an_engine_over_the_memory_is_refused_with_a_capacity_that_fits(bundle, tmp_path, machine):
    machine(8_000_000)
    with pytest.raises(LimitError, match=r"cache 16\.8 MB.*allows 8\.0 MB") as caught:
        build(bundle, tmp_path / "engine")
    assert not list(tmp_path.iterdir())
    most = int(re.search(r"to ([\d,]+) or less", str(caught.value))[1].replace(",", ""))
    with pytest.raises(LimitError):
        build(bundle, tmp_path / "engine", max_kv_cache_capacity=most + 1)
    build(bundle, tmp_path / "engine", max_kv_cache_capacity=most)
    assert inspected(tmp_path / "engine")["memory"]["total_bytes"] == pytest.approx(8e6, rel=0.02)
    machine(100_000)
    with pytest.raises(LimitError, match="Quantize the model"):
        build(bundle, tmp_path / "engine")


def test_the_whole_context_is_cut_to_the_memory(bundle, tmp_path, machine):
    def capacity():
        build_engine(Request(bundle, tmp_path / "e", max_batch_size=1, whole_context=True))
        limits = plan_of(tmp_path / "e")["limits"]
        assert limits["max_input_len"] == limits["max_kv_cache_capacity"]
        return limits["max_input_len"]

    assert capacity() == 8192
    machine(9_000_000)
    assert 4096 < capacity() < 8192
    assert inspected(tmp_path / "e")["memory"]["total_bytes"] == pytest.approx(7.2e6, rel=0.02)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kv_dtype", ["fp32", "int8"])
def test_the_stated_cache_is_what_a_full_engine_takes(built, kv_dtype):
    graph = decoder(hidden=16, inner=16, layers=4, heads=16, kv_heads=16, head_size=40)
    batch = 128 if kv_dtype == "fp32" else 256
    folder = built(graph, kv_dtype=kv_dtype, max_kv_cache_capacity=32, max_batch_size=batch)
    script = """
        import sys
        from modelkiln.engine import Engine

        engine, streams = Engine.load(sys.argv[1], threads=1), []
        for count in (1, int(sys.argv[2]) - 1):  # the first takes what does not grow with the batch
            streams += [engine.stream([1]) for _ in range(count)]
            next(streams[-1])
            print(open("/proc/self/status").read().partition("RssAnon:")[2].split()[0])
    """
    # In this process, the garbage of earlier tests could be freed between the two.
    one, full = map(int, run_python(script, folder, batch).split())
    memory = inspected(folder)["memory"]
    stated = memory["cache_bytes"] + memory["buffers_bytes"]
    assert 1024 * (full - one) == pytest.approx(stated, rel=0.1)


def test_inspect_shows_the_plan_and_kept_node_names(bundle, tmp_path):
    folder = tmp_path / "engine"
    build(bundle, folder)
    assert not any(op["nodes"] for op in inspected(folder)["plan"])
    text = command("inspect", folder).stdout
    assert re.search(r"max_kv_cache_capacity +4,096", text)
    assert re.search(r"cache +16\.8 MB", text)
    assert "linear gate0+up0, fp32 [192, 64], norm, gated silu" in text

    command("build", "--onnxDir", bundle, "--engineDir", folder, "--profilingDetailed")
    kept = [op["nodes"] for op in inspected(folder)["plan"]]
    nodes = decoder(head_size=32, positions=8192).nodes
    working = {name for name, node in nodes.items() if node.op_type != "Transpose"}
    assert {name for names in kept for name in names} == working
    assert kept[1] == ["norm", "q0", "k0", "v0"]
    assert "middle1" in command("inspect", folder).stdout


def test_inspect_refuses_what_is_no_sound_engine(bundle, tmp_path):
    assert "not a modelkiln engine" in command("inspect", bundle, status=2).stderr
    (build(bundle, tmp_path / "e") / "weights.bin").write_bytes(b"cut")
    assert "has 3 bytes" in command("inspect", tmp_path / "e", status=2).stderr


def test_a_number_as_text_in_genais_config_is_refused(built):
    files = {"genai_config": {"model": {"eos_token_id": ["2"], "decoder": {}}}}
    with pytest.raises(DamagedFileError, match=r"eos_token_id in .*genai_config\.json"):
        built(decoder(layers=1), files)


def test_debug_is_a_verbose_log(bundle, tmp_path):
    places = ("--onnxDir", bundle, "--engineDir", tmp_path / "engine")
    assert "debug:" not in command("build", *places).stderr
    log = command("build", *places, "--debug").stderr
    assert "max_batch_size=4" in log and "Memory at full capacity" in log
    assert log.count("attention, 4 heads of 32 on 2") == 2


@pytest.mark.parametrize(
    "arguments", [(), ("Hi", "--input-file", "f", "--output-file", "g"), ("--input-file", "f")]
)
def test_generate_takes_a_prompt_or_both_files(tmp_path, arguments):
    assert "--input-file" in command("generate", tmp_path, *arguments, status=2).stderr
