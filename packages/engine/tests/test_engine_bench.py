"""The arithmetic and the output of `modelkiln bench`, from given times."""

import json

import pytest
from engine_graphs import decoder

from modelkiln.contract import LimitError
from modelkiln.engine import Engine
from modelkiln.engine.bench import measure, report
from modelkiln.engine.bench.command import bench

# The default decoder: hidden 64, MLP 96, keys and values 32 each, two layers, vocabulary 200.
QKV, OUT, GATED, DOWN, HEAD = 128 * 64, 64 * 64, 192 * 64, 64 * 96, 200 * 64
LAYER = QKV + OUT + GATED + DOWN
READ, MACS = 1e7, 1e8
CACHE = 2 * 32 * 2  # a layer's bytes for a token, in fp16


@pytest.fixture
def given_limits(monkeypatch):
    monkeypatch.setattr(measure, "measure_limits", lambda engine: measure.Limits(READ, MACS))


@pytest.fixture
def given_times(monkeypatch, given_limits):
    """In the median of three rounds, each token takes 1 ms an operation and 20 ms in all."""

    def profiles():
        factors = iter([0.01, 5, 1, 0.5])  # the first only warms up

        def profile(engine, *sizes):
            each = 1e-3 * sizes[-1] * next(factors)
            return measure.Profile(sizes[-1], 20 * each, [each] * (len(engine._plan.ops) + 1))

        return profile

    monkeypatch.setattr(measure, "profile_prefill", profiles())
    monkeypatch.setattr(measure, "profile_decode", profiles())


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("storage", "size", "kv_dtype", "cache"),
    [
        ("fp32", 4, "fp32", 256),
        ("bf16", 2, "fp16", 128),
        ("q8", 34 / 32, "int8", 64 + 4 * 4),
        ("q4", 18 / 32, "fp16", 128),
    ],
)
def test_workload(built, storage, size, kv_dtype, cache, tied):
    with Engine.load(built(decoder(storage=storage, tied=tied), kv_dtype=kv_dtype)) as engine:
        assert measure.workload(engine) == measure.Workload(
            weight_bytes=(2 * LAYER + HEAD * (1 if tied else 2)) * size,
            decode_bytes=(2 * LAYER + HEAD) * size,
            prefill_macs=LAYER + QKV,
            cache_bytes_per_token=2 * cache,
        )


def test_shares_of_time_and_of_the_limits(built, given_times):
    with Engine.load(built(decoder(storage="q4", windows=[8, -1]))) as engine:
        found = report.run(engine, prefill=100, context=30, decode=20, rounds=3)
    for phase, tokens in ((found.prefill, 100), (found.decode, 20)):
        assert (phase.tokens, phase.tokens_per_s) == (tokens, pytest.approx(50))
        shares = [line.share_of_time for line in phase.operations]
        assert shares == sorted(shares, reverse=True)
        assert sum(shares) == pytest.approx(1)

    # After the last attention, only the last of the 100 rows is computed.
    macs = LAYER + QKV + (OUT + GATED + DOWN + HEAD) / 100
    assert found.prefill.share_of_limit == pytest.approx(macs / MACS / 0.02)
    cache = CACHE * (8 + 40)  # the window, and the mean context
    read = (2 * LAYER + HEAD) * 18 / 32 + cache
    assert found.decode.share_of_limit == pytest.approx(read / READ / 0.02)

    lines = {line.operation: vars(line) for line in found.decode.operations}
    for name, milliseconds, least in [
        ("gated linear q4 192x64", 2, 2 * GATED * 18 / 32 / READ),
        ("linear q4 200x64", 1, HEAD * 18 / 32 / READ),
        ("attention", 2, cache / READ),
        ("rotary", 4, None),
        ("sampling", 1, None),
        ("Python and detokenizing", 2, None),
    ]:
        expected = [
            name,
            1e3 * milliseconds,
            milliseconds / 20,
            least and 1e3 * least / milliseconds,
        ]
        assert list(lines[name].values()) == pytest.approx(expected)


def test_json(llama_folder, given_times, capsys):
    bench(llama_folder, rounds=3, threads=1, runner="cpu", as_json=True)
    found = json.loads(capsys.readouterr().out)
    assert list(found) == ["runner", "threads", "mode", "limits", "prefill", "decode", "device"]
    assert (found["runner"], found["threads"], found["mode"]) == ("cpu", 1, "q4")
    assert found["limits"] == {"read_bytes_per_s": READ, "int8_macs_per_s": MACS}
    assert (found["prefill"]["tokens"], found["decode"]["tokens"]) == (400, 64)
    assert found["decode"]["operations"][0] == {
        "operation": "rotary",
        "microseconds_per_token": pytest.approx(4000),
        "share_of_time": pytest.approx(0.2),
        "share_of_limit": None,
    }


def test_text(llama_folder, given_times, capsys):
    bench(llama_folder, rounds=3, threads=1, runner="cpu")
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0] == "q4 engine on cpu, 1 threads"
    assert "Decode, 64 tokens: 50.0 tokens/s, 27% of the read limit" in lines
    assert "linear q4 200x64 1,000.0 5.0% 72%" in lines
    assert "rotary 4,000.0 20.0%" in lines


def test_real_rounds_fit_a_small_cache_and_pass_end_tokens(built, given_limits):
    ends = {"config": {"eos_token_id": list(range(200))}}
    with Engine.load(built(decoder(), ends, max_kv_cache_capacity=40)) as engine:
        found = report.run(engine, None, 16, None, 1)
        assert engine._scheduler.seconds is None
    assert (found.prefill.tokens, found.decode.tokens) == (39, 23)
    for phase in (found.prefill, found.decode):
        assert sum(line.share_of_time for line in phase.operations) == pytest.approx(1)


@pytest.mark.parametrize(
    ("prefill", "context", "decode", "message"),
    [(401, 16, 1, "401 tokens.* 400"), (1, 400, 112, "112 tokens after 400 .* 512")],
)
def test_sizes_that_do_not_fit(llama, prefill, context, decode, message):
    with pytest.raises(LimitError, match=message):
        report.run(llama, prefill, context, decode, 1)
