"""The benchmark's targets, report and results files."""

from xml.etree import ElementTree

import pytest
from benchmark_results import (
    MACHINE,
    batch,
    convert,
    everything,
    holding,
    long,
    memory,
    overhead,
    quality,
    short,
    startup,
)
from benchmarks import results
from benchmarks.__main__ import main
from benchmarks.method import (
    GENAI,
    LLAMA,
    LLAMA_NO_FLASH,
    OPENVINO,
    OURS,
    OURS_GPTQ,
    OURS_SIZED,
    PEERS,
)
from benchmarks.processes import BenchmarkError
from benchmarks.report import markdown
from benchmarks.targets import judge


def target(one, measure):
    (found,) = [each for each in judge(holding(one)) if each.measure.startswith(measure)]
    return found


def test_ratios_are_of_medians_to_the_fastest_peer_of_each_measure():
    peer, limit = target(short(decode=165), "decode, short").checks
    assert (peer.against, peer.value, limit.value) == (GENAI, 1.5, pytest.approx(0.66))
    peer, limit = target(short(prefill=450), "prefill, 512").checks
    assert (peer.against, peer.value, limit.value) == (OPENVINO, 1.5, pytest.approx(0.45))
    assert target(short(decode=165), "decode beside").checks[0].value == 1.65


def test_our_other_tiers_are_not_peers():
    one = short()
    one.add(f"{OURS}, cpu_avx", decode=5000, prefill=5000)
    assert target(one, "decode, short").checks[0].against == GENAI
    assert f"| {OURS}, cpu_avx | 5000.0" in markdown(holding(one))


@pytest.mark.parametrize(
    ("measure", "meets", "misses"),
    [
        ("decode, short", short(decode=220), short(decode=219)),
        ("prefill, 512", short(prefill=420), short(prefill=419)),  # by the ratio alone
        ("decode beside", short(decode=130), short(decode=129)),
        ("prefill beside", short(prefill=200), short(prefill=199)),
        ("decode after", long(45, 1), long(44.9, 999)),
        ("prefill, 4,096", long(1, 120), long(999, 119)),
        ("4 sequences", batch(85, 100, 50), batch(84, 100, 50)),
        ("4 sequences", batch(30, 100, 10), batch(29, 100, 10)),
        ("Python", overhead(0.049), overhead(0.05)),
        ("peak resident", memory(250e6), memory(251e6)),
        ("time to first", startup(0.5), startup(0.51)),
        ("conversion time", convert(seconds=60), convert(seconds=61)),
        ("conversion memory", convert(resident=1.49e9), convert(resident=1.5e9)),
        ("conversion disk", convert(disk=6.7e9), convert(disk=6.8e9)),
        ("KL", quality(0.225), quality(0.226)),
        ("KL", quality(0.25, model="1.7B"), quality(0.251, model="1.7B")),
        ("weight bytes", quality(0.1), quality(0.1, size=90.1e6)),
        ("KL divergence from fp32, gptq", quality(0.125, OURS_GPTQ), quality(0.126, OURS_GPTQ)),
        ("KL divergence from fp32, gptq w", quality(0.069, OURS_SIZED), quality(0.07, OURS_SIZED)),
        ("file bytes", quality(0, OURS_SIZED, 91e6), quality(0, OURS_SIZED, 92e6)),
    ],
)
def test_each_target_turns_at_its_bound(measure, meets, misses):
    assert target(meets, measure).verdict == "met"
    assert target(misses, measure).verdict == "missed"


def test_long_decode_is_judged_against_the_better_of_llama_cpps_settings():
    one = long(45, 120)
    one.add(LLAMA_NO_FLASH, decode=36)
    (check,) = target(one, "decode after").checks
    assert (check.against, check.value) == (LLAMA_NO_FLASH, 1.25)


def test_a_missing_peer_is_never_a_plain_success():
    assert "not every peer" in target(short(peers=[LLAMA]), "prefill, 512").verdict
    assert "not judged" in target(short(peers=[]), "prefill, 512").verdict
    assert "not judged" in target(short(peers=[GENAI]), "decode beside").verdict
    assert "not judged" in target(short(prefill=700, peers=[]), "prefill, 512").verdict


@pytest.mark.parametrize(
    ("ours", "peer", "verdict"), [(200, 126, "met"), (199, 126, "missed"), (200, 124, "missed")]
)
def test_the_limit_counts_only_where_the_ratio_is_out_of_reach(ours, peer, verdict):
    one = short(decode=ours)
    one.samples[GENAI]["decode"] = [peer] * 3
    assert target(one, "decode, short").verdict == verdict


def test_report_rows():
    lines = markdown(everything()).splitlines()
    for row in [
        "| decode, short context | 135M | 1.50x onnxruntime-genai; 66.0% of the read limit, "
        "which is 2.27x that peer | ≥ 2.0x or ≥ 80% | **missed** |",
        "| time to first token | 135M | 0.80x llama.cpp | ≤ 1.0x | met |",
        "| tokens/s: median (range) | 135M | 360M |",
        "| llama.cpp | 100.0 (80.0 to 500.0) | 100.0 (80.0 to 500.0) |",
        "| 135M | modelkiln | 200 | 90 | 10 |",
        "| 1.7B | modelkiln | 10.0 | 1,000 | 5,000 |",
        "| 135M | llama.cpp | 0.2500 | 80.0 | 90.0 | 90.0 |",
    ]:
        assert row in lines


def test_timings_from_a_busy_machine_are_flagged():
    found = everything()
    assert "Measure again" not in markdown(found)
    found.section("long")[0].disturbance = found.section("quality")[0].disturbance = 0.3
    assert "took part of the CPUs during long on 135M (30%).\n" in markdown(found)


def test_a_near_miss_is_not_rounded_up_to_the_target():
    assert "| 1.499x openvino-genai | ≥ 1.5x | **missed** |" in markdown(holding(long(44.97, 1)))


def test_merge_and_report_commands(tmp_path, capsys):
    first, second, both = (tmp_path / f"{name}.json" for name in ("first", "second", "both"))
    holding(startup(0.4), short(decode=50)).save(first)
    holding(short(decode=70, peers=[LLAMA])).save(second)
    assert main(["merge", str(first), str(second), "--output", str(both)]) == 0
    # The later block replaces the earlier whole: no ratio spans two runs.
    assert results.load(both).blocks == [short(decode=70, peers=[LLAMA]), startup(0.4)]
    assert main(["report", str(first), str(second)]) == 0
    assert capsys.readouterr().out == markdown(results.load(both))


def test_results_of_two_machines_are_not_merged():
    other = MACHINE.model_copy(update={"cpu": "Other CPU"})
    with pytest.raises(BenchmarkError, match=r"Test CPU.*Other CPU"):
        results.merge([holding(), holding(machine=other)])


def test_plot_shows_every_engine_and_speed(tmp_path):
    pytest.importorskip("matplotlib", reason="the plot needs matplotlib")
    everything().save(tmp_path / "results.json")
    assert main(["report", str(tmp_path / "results.json"), "--plot", str(tmp_path / "a.svg")]) == 0
    texts = {node.text for node in ElementTree.parse(tmp_path / "a.svg").findall(".//{*}text")}
    assert {OURS, *PEERS, "135M", "360M", "165", "420", "45.0", "120"} <= texts
