"""The feature probe, against the kernel's own report and against emulated CPUs."""

import platform
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from modelkiln.contract import variants
from modelkiln.contract.errors import RunnerError
from modelkiln.nativebuild import build, generate
from modelkiln.nativebuild.tiers import MACROS

HERE = Path(__file__).parent
PROBE = "probe/libmodelkiln_probe.so"
CROSS = "aarch64-linux-gnu-g++"
SUM_OF_SQUARES = str(sum(n * n for n in range(-128, 128)))

# Linux's names, where they differ from the compilers'.
LINUX_NAMES = {
    "sse3": "pni",
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
    "avxvnni": "avx_vnni",
    "avx512vnni": "avx512_vnni",
    "neon": "asimd",
    "dotprod": "asimddp",
}


def need_x86_and(*programs):
    if platform.machine() != "x86_64":
        pytest.skip("needs an x86-64 host")
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)} (Debian: qemu-user, g++-aarch64-linux-gnu)")


def compile_program(compiler, name, folder, *flags):
    source = HERE / f"programs/{name}.cpp"
    subprocess.run(
        [compiler, "-std=c++17", source, *flags, "-ldl", "-o", folder / name], check=True
    )
    return folder / name


def words(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def choice(folder, features, monkeypatch, name=None):
    monkeypatch.setattr(variants, "cpu_features", lambda _: frozenset(features))
    return variants.choose_variant(folder, name)


@pytest.fixture(scope="module")
def x86_call(tmp_path_factory):
    need_x86_and("qemu-x86_64")
    return compile_program("c++", "call", tmp_path_factory.mktemp("x86"), "-march=x86-64")


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    """The sample's cross-compiled variants, and the program that calls them."""
    need_x86_and("qemu-aarch64", CROSS)
    project = shutil.copytree(HERE / "sample", tmp_path_factory.mktemp("arm") / "sample")
    with (project / "build.toml").open("a") as file:
        file.write('[modelkiln.pybind11]\nname = "_native"\nsrc = ["csrc/dot.cpp"]\n')
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", CROSS)
        folder = build(project)
    assert folder == project / "build/linux-aarch64/variants"
    assert not list(folder.parent.glob("_native*"))
    return folder, compile_program(CROSS, "call", project)


def test_the_probe_agrees_with_linux(built):
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    flags = next(line for line in lines if line.startswith(("flags", "Features"))).split()
    known = MACROS[platform.machine()]
    assert variants.cpu_features(built) == {n for n in known if LINUX_NAMES.get(n, n) in flags}


@pytest.mark.parametrize(
    ("cpu", "tier"),
    [
        ("qemu64,-pni", "cpu"),
        ("Nehalem", "cpu"),
        ("SandyBridge", "cpu_avx"),
        ("Haswell", "cpu_avx2"),
        ("Haswell,-fma", "cpu_avx"),
        ("Haswell,-xsave", "cpu"),  # CPUID shows AVX2, but the system cannot save its registers
    ],
)
def test_an_emulated_x86_gets_a_tier_that_it_runs(built, x86_call, monkeypatch, cpu, tier):
    run = ["qemu-x86_64", "-cpu", cpu, x86_call]
    chosen = choice(built, words(*run, "features", built / PROBE), monkeypatch)
    assert chosen.name == tier
    assert words(*run, "dot", chosen.library) == [SUM_OF_SQUARES]


@pytest.mark.parametrize(
    ("cpu", "tier"),
    [("cortex-a72", "cpu"), ("neoverse-n1", "cpu_dotprod"), ("max", "cpu_i8mm")],
)
def test_an_emulated_arm_gets_a_tier_that_it_runs(arm, monkeypatch, cpu, tier):
    folder, call = arm
    run = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu, call]
    chosen = choice(folder, words(*run, "features", folder / PROBE), monkeypatch)
    assert chosen.name == tier
    assert words(*run, "dot", chosen.library) == [SUM_OF_SQUARES]


def test_a_refused_tier_really_would_crash(built, x86_call, monkeypatch, tmp_path):
    run = ["qemu-x86_64", "-cpu", "Nehalem", x86_call]
    with pytest.raises(RunnerError, match="cpu_avx2 needs avx, avx2, f16c, fma"):
        choice(built, words(*run, "features", built / PROBE), monkeypatch, "cpu_avx2")
    library = built / "cpu_avx2/libsample_dot.so"
    crashed = subprocess.run([*run, "dot", library], cwd=tmp_path, capture_output=True)
    assert crashed.returncode == -signal.SIGILL


def test_variants_for_another_machine_are_refused(arm):
    with pytest.raises(RunnerError, match="another kind of machine"):
        variants.choose_variant(arm[0])


def test_what_xcr0_has_off_is_not_used(built, project, monkeypatch):
    need_x86_and()
    if "cpu_avx512vnni" not in {variant.name for variant in variants.find_variants(built)}:
        pytest.skip("this compiler cannot build cpu_avx512vnni")
    generate(project)
    decode = compile_program("c++", "decode", project, f"-I{project / 'cmake'}")
    tiers = {
        xcr0: choice(built, set(words(decode, xcr0)) - {"avxvnni"}, monkeypatch).name
        for xcr0 in ("0xe7", "0x67", "0x07", "0xe3", "0x03")
    }
    assert tiers == {
        "0xe7": "cpu_avx512vnni",
        "0x67": "cpu_avx2",
        "0x07": "cpu_avx2",
        "0xe3": "cpu",
        "0x03": "cpu",
    }
    assert "avxvnni" in words(decode, "0x07")
    assert "avxvnni" not in words(decode, "0x03")
