"""Flags: instruction sets, libraries to link, and those that make a build repeatable."""

import ctypes
import json
import platform
import shutil
import subprocess

import pytest

from modelkiln.contract import InputError, ToolError, load_payload
from modelkiln.contract.variants import find_variants
from modelkiln.nativebuild import build, pack
from modelkiln.nativebuild.flags import split_flags

x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are x86's")
CHOOSER = '[kernel.chooser]\nbackend = "cpu"\ndepends = []\nsrc = ["chooser.cpp"]\ncxx-flags = [{}]'
CALLER = '#include "api.h"\nextern "C" int theirs();\nEXPORT int ours() { return theirs() + 1; }\n'


@x86
def test_a_tier_requires_what_all_kernels_turn_on(project, edit, caplog):
    def requires():
        (variant,) = find_variants(build(project, variants=["cpu"]))
        return variant.requires

    (project / "csrc/wide.cpp").write_text("static_assert(__AVX2__ && __FMA__);\n")
    edit('"-Wall"', '"-march=haswell"')
    assert {"avx2", "fma", "f16c"} < requires()
    assert "every CPU tier needs" in caplog.text

    (project / "chooser.cpp").write_text("#ifdef __AVX__\n#error\n#endif\n")
    edit(CHOOSER.format('"-msse3"'))
    assert requires() == {"sse2", "sse3"}
    edit('"-msse3"', "")
    assert requires() == {"sse2"}


@x86
@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-g++"), reason="no Arm cross compiler")
@pytest.mark.parametrize(
    ("flag", "source", "clash"),
    [("-msse3", "", "-msse3"), ("-Wall", "#include <xmmintrin.h>\n", "xmmintrin.h")],
)
def test_a_project_for_x86_alone_skips_arm_unless_asked(project, edit, caplog, flag, source, clash):
    (project / "csrc/x86.cpp").write_text(source)
    edit("-Wall", flag)
    edit('[modelkiln]\ncpu-tiers = ["cpu", "cpu_dotprod"]')
    assert [variant.name for variant in find_variants(build(project))] == ["cpu"]
    (said,) = [line for line in caplog.messages if line.startswith("Skipping aarch64")]
    assert clash in said
    with pytest.raises(ToolError, match=clash):
        build(project, variants=["aarch64"])


def test_a_third_party_library_is_linked_followed_and_carried(project, edit, tmp_path, monkeypatch):
    vendor = tmp_path / "some vendor"
    vendor.mkdir()

    def release(value):
        words = ["c++", "-shared", "-fPIC", "-xc++", "-", "-Wl,-soname,libtheirs.so", "-o"]
        source = f'extern "C" int {value}() {{ return 41; }}'
        subprocess.run([*words, vendor / "libtheirs.so"], input=source, text=True, check=True)

    (project / "csrc/caller.cpp").write_text(CALLER)
    run_path = "$ORIGIN/a b:/`true`${HOME}>'\"\\&"
    flag = json.dumps(f"-Wl,-z,now -Wl,-rpath,{run_path}")
    edit('"-Wall"', f'"-L../some vendor", "-ltheirs", "-lm", {flag}')
    release("theirs")
    (variant,) = find_variants(build(project, variants=["cpu"]))
    assert run_path.encode() in variant.library.read_bytes()
    (packed,) = pack(project)
    release("renamed")
    with pytest.raises(ToolError, match=r"undefined reference to .theirs"):
        build(project, variants=["cpu"])
    shutil.rmtree(vendor)
    with pytest.raises(OSError, match="libtheirs"):
        ctypes.CDLL(variant.library)
    monkeypatch.setenv("MODELKILN_CACHE", str(tmp_path / "cache"))
    assert load_payload(packed).library.ours() == 42


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        *((".", f"../a{odd}b", "Rename the folder") for odd in ("|", ";", '"', "\\", "$(", "${")),
        (".", "../mod\udce8le", "is not UTF-8"),
        ("csrc/dot.cpp", "csrc/a|b.cpp", r"line 10: .* Rename it"),
    ],
    ids=ascii,
)
def test_a_name_that_cmake_would_misread_is_refused(project, old, new, message):
    renamed = (project / old).rename((project / new).resolve())
    with pytest.raises(InputError, match=message):
        build(renamed if renamed.is_dir() else project, variants=["cpu"])


def test_a_patch_from_powershell_is_named(project, edit):
    (project / "a.patch").write_text("--- a/csrc/dot.cpp\n", "utf-16")
    edit('[modelkiln]\npatches = ["a.patch"]')
    with pytest.raises(InputError, match=r"a\.patch is UTF-16"):
        build(project, variants=["cpu"])


def test_a_build_in_another_folder_packs_to_the_same_bytes(project, tmp_path, caplog):
    source = project / "csrc/file.cpp"
    source.write_text('#include "api.h"\nEXPORT const char* file() { return __FILE__; }\n')
    sums = set()
    for folder in (shutil.copytree(project, tmp_path / "elsewhere"), project):
        build(folder, variants=["cpu"])
        sums.add((pack(folder)[0] / "SHA256SUMS").read_text())
    assert len(sums) == 1
    assert not caplog.text
    source.write_text("")
    pack(project)
    assert "cpu was built from older sources" in caplog.text


def test_only_the_linkers_flags_go_to_the_linker():
    flags = ["-lineinfo", "-lcuda", "-Xptxas", "-lmem", "-L", "lib", "-Wl,-z,now", "-Wlogical-op"]
    assert split_flags(flags) == (
        ("-lineinfo", "-Xptxas", "-lmem", "-Wlogical-op"),
        ("-lcuda", "-Llib", "-Wl,-z,now"),
    )
