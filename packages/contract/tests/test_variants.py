import json
import shutil
import subprocess

import pytest

from modelkiln.contract.errors import RunnerError
from modelkiln.contract.variants import (
    choose_variant,
    cpu_features,
    find_variants,
    usable_variants,
)

PROBE = "probe/libmodelkiln_probe.so"
SANDY_BRIDGE = """
extern "C" int modelkiln_cpu_features(const char** names, int) {
  names[0] = "sse2";
  names[1] = "avx";
  return 2;
}
"""


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler to build a probe")
    path = tmp_path_factory.mktemp("probe") / "probe.so"
    command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", path]
    subprocess.run(command, input=SANDY_BRIDGE, text=True, check=True)
    return path


def describe(folder, name, **changes):
    fields = {"format_version": 1, "name": name, "library": "lib.so", "requires": [], "priority": 0}
    (folder / name).mkdir(exist_ok=True)
    (folder / name / "variant.json").write_text(json.dumps(fields | changes))
    (folder / name / "lib.so").write_text("not a library: choosing must load only the probe")


@pytest.fixture
def folder(tmp_path, probe):
    (tmp_path / "probe").mkdir()
    shutil.copy(probe, tmp_path / PROBE)
    describe(tmp_path, "cpu", requires=["sse2"])
    describe(tmp_path, "cpu_avx", requires=["sse2", "avx"], priority=10)
    describe(tmp_path, "cpu_avx2", requires=["sse2", "avx", "avx2", "fma"], priority=20)
    return tmp_path


def test_the_best_that_the_cpu_runs_is_chosen(folder):
    assert cpu_features(folder) == {"sse2", "avx"}
    assert [variant.name for variant in find_variants(folder)] == ["cpu_avx2", "cpu_avx", "cpu"]
    assert [variant.name for variant in usable_variants(folder)] == ["cpu_avx", "cpu"]
    assert choose_variant(str(folder)).library == folder / "cpu_avx/lib.so"


def test_a_named_variant_is_used_or_refused(folder):
    assert choose_variant(folder, "cpu").name == "cpu"
    with pytest.raises(RunnerError, match=r"cpu_avx2 needs avx2, fma, .* can run cpu_avx, cpu\."):
        choose_variant(folder, "cpu_avx2")
    with pytest.raises(RunnerError, match=r"'cuda' is not built.* cpu_avx2, cpu_avx, cpu\."):
        choose_variant(folder, "cuda")


def test_a_feature_that_the_probe_does_not_know_counts_as_absent(folder):
    describe(folder, "cpu_amx", requires=["amx"], priority=99)
    assert choose_variant(folder).name == "cpu_avx"


def test_only_wider_tiers_are_built(folder):
    shutil.rmtree(folder / "cpu")
    shutil.rmtree(folder / "cpu_avx")
    with pytest.raises(RunnerError, match="Build a lower tier"):
        choose_variant(folder)


def test_nothing_is_built(tmp_path):
    assert usable_variants(tmp_path / "absent") == []
    with pytest.raises(RunnerError, match="No variant is built"):
        choose_variant(tmp_path / "absent")


def test_a_missing_library_is_named_and_the_others_still_work(folder):
    (folder / "cpu_avx/lib.so").unlink()
    with pytest.raises(RunnerError, match=r"cpu_avx/lib\.so is missing"):
        choose_variant(folder)
    assert choose_variant(folder, "cpu").name == "cpu"


def test_a_damaged_or_missing_probe(folder):
    (folder / PROBE).write_text("damaged")
    with pytest.raises(RunnerError, match="probe does not load"):
        choose_variant(folder)
    (folder / PROBE).unlink()
    with pytest.raises(RunnerError, match=r"probe .* is missing"):
        choose_variant(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "Upgrade modelkiln"),
        ({"library": "../cpu_avx/lib.so"}, "is damaged"),
        ({"requires": "sse2"}, "is damaged"),
        ({"requires": [1]}, "is damaged"),
        ({"priority": None}, "is damaged"),
    ],
)
def test_a_bad_description(folder, changes, message):
    describe(folder, "cpu", **changes)
    with pytest.raises(RunnerError, match=message):
        choose_variant(folder)


def test_a_truncated_description(folder):
    (folder / "cpu/variant.json").write_text('{"name": ')
    with pytest.raises(RunnerError, match=r"variant\.json is not valid JSON"):
        choose_variant(folder)
