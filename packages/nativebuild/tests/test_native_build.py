import ctypes
import platform
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from modelkiln.contract.errors import InputError, OutputError, ToolError, UnsupportedError
from modelkiln.contract.variants import choose_variant, find_variants, usable_variants
from modelkiln.nativebuild import build, generate

X86 = platform.machine() == "x86_64"
WIDER, FOREIGN = ("cpu_avx2", "cpu_dotprod") if X86 else ("cpu_dotprod", "cpu_avx2")


def text_from(library, function):
    call = getattr(ctypes.CDLL(str(library)), function)
    call.restype = ctypes.c_char_p
    return call().decode()


def names(folder):
    return [variant.name for variant in find_variants(folder)]


def test_every_tier_that_runs_here_computes_the_right_sum(built):
    a, b = range(-128, 127), range(127, -128, -1)
    arrays = [(ctypes.c_int8 * 255)(*values) for values in (a, b)]
    usable = usable_variants(built)
    assert usable[-1].name == "cpu"
    assert WIDER in names(built)
    for variant in usable:
        assert text_from(variant.library, "tier") == variant.name
        total = ctypes.CDLL(str(variant.library)).dot(*arrays, 255)
        assert total == sum(x * y for x, y in zip(a, b, strict=True))


def test_rebuilding_keeps_the_output_current_and_whole(project, edit):
    edit('"-Wall"', r"""'-DTEXT="a b $HOME ${x} @y@ \\ é"'""")
    (project / "csrc/text.h").write_text("#define RESULT TEXT\n")
    source = project / "csrc/text.cpp"
    source.write_text(
        '#include "api.h"\n#include "text.h"\nEXPORT const char* text() { return RESULT; }\n'
    )
    folder = build(project, variants=["cpu", WIDER], jobs=1)
    library = choose_variant(folder, "cpu").library
    assert names(folder) == [WIDER, "cpu"]
    assert text_from(library, "text") == "a b $HOME ${x} @y@ \\ é"
    assert not (project / "CMakeLists.txt").exists()

    # A header changes, and the other tier is left out: it must not stay to be chosen, stale.
    (folder / "notes.txt").write_text("mine")
    (project / "csrc/text.h").write_text('#define RESULT "second"\n')
    build(project, variants=["cpu"])
    assert names(folder) == ["cpu"]
    assert text_from(shutil.copy(library, project / "reloaded.so"), "text") == "second"
    assert (folder / "notes.txt").read_text() == "mine"

    good = library.read_bytes()
    source.write_text("int broken() { return undeclared; }\n")
    with pytest.raises(ToolError, match=r"(?s)Building cpu failed.*text\.cpp:1.*undeclared"):
        build(project, variants=["cpu"])
    source.write_text('#include "api.h"\nint absent();\nEXPORT int f() { return absent(); }\n')
    with pytest.raises(ToolError, match=r"undefined .*absent"):
        build(project, variants=["cpu"])
    assert library.read_bytes() == good

    source.unlink()
    (folder / WIDER).mkdir()
    (folder / WIDER / "variant.json").write_text("mine")
    with pytest.raises(OutputError, match="did not write it"):
        build(project, variants=["cpu", WIDER])
    assert (folder / WIDER / "variant.json").read_text() == "mine"
    assert library.read_bytes() == good


@pytest.mark.skipif(not X86 or not shutil.which("g++"), reason="limits GNU as to an x86 subset")
def test_a_compiler_that_takes_the_flags_but_cannot_assemble(project, edit, command, monkeypatch):
    monkeypatch.setenv("CXX", "g++ -Wa,-march=generic64+avx")
    edit('[modelkiln]\ncpu-tiers = ["cpu", "cpu_avx", "cpu_avx2"]')
    for options in ([], ["--quiet"]):
        done = command("build", project, *options)
        assert done.returncode == 0, done.stderr
        assert done.stderr.count("Skipping cpu_avx2") == 1
        assert done.stdout == f"{project / 'build/variants'}\n"
    named = command("build", project, "--variant", "cpu_avx2")
    assert named.returncode == 2
    assert "cpu_avx2 was asked for" in named.stderr
    assert names(project / "build/variants") == ["cpu_avx", "cpu"]


@pytest.mark.skipif(not X86, reason="uses an x86 flag")
def test_cxxflags_cannot_widen_the_baseline(project, monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-mavx2")
    with pytest.raises(ToolError, match=r"beyond\s+this\s+tier"):
        build(project, skip=["aarch64"])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"variants": ["cpu_avx3"]}, InputError, "no variant 'cpu_avx3'. Did you mean"),
        ({"variants": ["cuda_v13"]}, UnsupportedError, "cuda_v13"),
        ({"variants": ["cpu_i8mm"]}, InputError, "not among the project's cpu-tiers"),
        ({"jobs": 0}, InputError, "jobs must be 1 or more"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(project, edit, arguments, error, message):
    edit(f'[modelkiln]\ncpu-tiers = ["cpu", "{FOREIGN}"]')
    with pytest.raises(error, match=message):
        build(project, **arguments)
    assert not (project / "build").exists()


def test_a_missing_compiler(project, monkeypatch):
    monkeypatch.setenv("MODELKILN_AARCH64_CXX", "c++")
    with pytest.raises(
        ToolError if X86 else InputError, match=r"compiles for x86_64|cross compiler"
    ):
        build(project, variants=[FOREIGN])
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(ToolError, match="no-such-compiler does not work"):
        build(project)
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(project))
    with pytest.raises(ToolError, match=r"no C\+\+ compiler"):
        build(project)


def test_a_wheel_built_from_the_sdist_holds_the_tiers_and_the_module(project, edit, tmp_path):
    edit(f'[modelkiln]\ncpu-tiers = ["cpu", "{WIDER}"]')
    edit('[modelkiln.library]\nname = "runner"\nfolder = "runners"\nlink = ["threads"]')
    edit('[modelkiln.pybind11]\nname = "_native"\nsrc = ["module.cpp"]\ncxx-flags = ["-O0"]')
    (project / "module.cpp").write_text(
        "#include <pybind11/pybind11.h>\n"
        "#if defined(__SSE3__) || defined(__ARM_FEATURE_DOTPROD)\n#error not baseline\n#endif\n"
        'PYBIND11_MODULE(_native, m) { m.def("twice", [](int n) { return 2 * n; }); }\n'
    )
    generate(project, ops_id="v1")
    (project / "build").mkdir()
    (project / "build/leftover.so").touch()
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", project], check=True)

    with tarfile.open(next(project.glob("dist/*.tar.gz"))) as sdist:
        assert not [name for name in sdist.getnames() if "leftover" in name]
    site = tmp_path / "site"
    with zipfile.ZipFile(next(project.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    assert names(site / "sample_dot/runners") == [WIDER, "cpu"]
    variant = choose_variant(site / "sample_dot/runners")
    assert variant.library.name == "librunner.so"
    assert text_from(variant.library, "tier") == variant.name
    script = "from sample_dot import _native; print(_native.twice(21))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=site, text=True) == "42\n"
