"""Payloads of a project that links two libraries of its own, checked with tar and readelf."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from modelkiln.contract import InputError, OutputError, ToolError
from modelkiln.contract.payloads import installed_folder
from modelkiln.contract.variants import PROBE
from modelkiln.nativebuild import build, pack

HERE = f"linux-{os.uname().machine}"
TIERS = ["cpu", "cpu_avx" if os.uname().machine == "x86_64" else "cpu_dotprod"]
ANSWER = """
#include <unistd.h>
#include "api.h"
extern "C" int outer();
EXPORT int answer() { return getpid() ? outer() : 0; }
"""
LOAD = """
import ctypes, json, sys
from modelkiln.contract import load_payload
loaded = load_payload(*sys.argv[1:])
loaded.library.tier.restype = ctypes.c_char_p
with open("/proc/self/maps") as maps:
    inner = {line.split(maxsplit=5)[5].strip() for line in maps if "libinner" in line}
results = loaded.library.tier().decode(), loaded.library.answer()
print(json.dumps([*results, [*inner], loaded.passed_over]))
"""


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def compile_library(folder, name, source, *flags):
    file, soname = folder / f"lib{name}.so.1.2", f"lib{name}.so.1"
    run(
        "cc",
        "-shared",
        "-fPIC",
        "-xc",
        "-",
        f"-Wl,-soname,{soname}",
        "-o",
        file,
        *flags,
        input=source,
    )
    for link in (soname, f"lib{name}.so"):
        (folder / link).symlink_to(file.name)


@pytest.fixture(scope="module")
def linked(tmp_path_factory):
    """A built project that needs libouter, which needs libinner and has no run path."""
    vendor = tmp_path_factory.mktemp("vendor")
    compile_library(vendor, "inner", "int inner(void) { return 40; }")
    outer = "int inner(void); int outer(void) { return inner() + 2; }"
    compile_library(vendor, "outer", outer, f"-L{vendor}", "-linner")
    project = shutil.copytree(Path(__file__).parent / "sample", vendor.with_name("linked é"))
    (project / "csrc/answer.cpp").write_text(ANSWER)
    libraries = f"-Wl,--as-needed -L{vendor} -louter -Wl,-rpath-link,{vendor}"
    compiler = vendor / "c++"
    compiler.write_text(f'#!/bin/sh\nexec c++ "$@" {libraries}\n')
    compiler.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", str(compiler))
        build(project, variants=TIERS)
    return project, vendor


@pytest.fixture
def packed(linked, tmp_path, monkeypatch):
    monkeypatch.setenv("MODELKILN_CACHE", str(tmp_path / "cache"))

    def packed(output="dist", project=linked[0], **options):
        with monkeypatch.context() as patch:
            patch.setenv("LD_LIBRARY_PATH", str(linked[1]))
            (folder,) = pack(project, tmp_path / output, **options)
        return folder

    return packed


def load(*arguments):
    return json.loads(run(sys.executable, "-c", LOAD, *arguments))


def test_a_moved_payload_loads_the_libraries_that_it_carries(packed, tmp_path):
    folder = packed()
    assert folder == tmp_path / "dist" / HERE
    moved = folder.rename(tmp_path / "elsewhere")
    tier, answer, (inner,), passed_over = load(moved)
    assert (tier, answer, passed_over) == (TIERS[1], 42, [])
    assert Path(inner).is_relative_to(tmp_path / "cache")
    assert load(moved, "cpu")[:2] == ["cpu", 42]


def test_ordinary_tools_read_the_archives(packed, linked, tmp_path):
    folder = packed()
    assert run("sha256sum", "--check", "SHA256SUMS", cwd=folder).count(": OK") == len(TIERS)
    run("tar", "xzf", folder / "sample-dot-cpu.tar.gz", cwd=tmp_path)
    libraries = [f"lib{name}.so.{end}" for name in ("inner", "outer") for end in ("1", "1.2")]
    assert sorted(path.name for path in (tmp_path / "cpu").iterdir()) == [
        *libraries,
        "libsample_dot.so",
        "variant.json",
    ]
    assert (tmp_path / "cpu/libinner.so.1").readlink() == Path("libinner.so.1.2")
    dynamic = run("readelf", "--dynamic", tmp_path / "cpu/libsample_dot.so")
    assert re.findall(r"Library r\w+: \[(.*)\]", dynamic) == ["$ORIGIN"]


def test_the_same_inputs_give_the_same_bytes(packed, linked, tmp_path):
    first = packed("first", jobs=1)
    copy = shutil.copytree(linked[0], tmp_path / "copy", copy_function=shutil.copyfile)
    second = packed("second", copy, jobs=3)
    assert run("diff", "--recursive", first, second) == ""


def test_a_tier_that_does_not_load_gives_way_with_its_reason(packed):
    folder = packed()
    (folder / f"sample-dot-{TIERS[1]}.tar.gz").write_bytes(b"cut short")
    tier, _, _, (reason,) = load(folder)
    assert tier == "cpu"
    assert re.match(rf"{TIERS[1]} .*does not match its checksum", reason)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [(rb"libc\.so\.6", b"libc.so.9", "libc.so.9"), (rb"GLIBC_2\.", b"GLIBC_9.", "GLIBC_9")],
    ids=["library", "glibc"],
)
def test_what_the_system_lacks_is_named_and_the_others_work(
    packed, linked, tmp_path, old, new, named
):
    """A system without them is imitated by renaming what the library asks for."""
    project = shutil.copytree(linked[0], tmp_path / "copy")
    library = project / "build/variants" / TIERS[1] / "libsample_dot.so"
    content, count = re.subn(old, new, library.read_bytes())
    assert count
    library.write_bytes(content)
    tier, _, _, (reason,) = load(packed(project=project))
    assert tier == "cpu"
    assert named in reason


def test_a_dependency_that_cannot_be_found_stops_the_pack(linked, packed, tmp_path):
    earlier = (packed() / "SHA256SUMS").read_text()
    with pytest.raises(ToolError, match=r"libsample_dot\.so needs libouter\.so\.1"):
        pack(linked[0], tmp_path / "dist")
    assert run("sha256sum", "--check", cwd=tmp_path / "dist" / HERE, input=earlier)


def test_a_probe_with_a_dependency_stops_the_pack(packed, linked, tmp_path):
    project = shutil.copytree(linked[0], tmp_path / "copy")
    shutil.copyfile(linked[1] / "libouter.so", project / "build/variants" / PROBE)
    with pytest.raises(ToolError, match=r"probe\.so needs libinner\.so\.1, but must load before"):
        packed(project=project)


def test_install_puts_the_chosen_variants_in_the_cache(packed):
    shutil.rmtree(packed(variants=["cpu"], install=True))
    assert load(installed_folder("sample-dot"))[:2] == ["cpu", 42]


def test_mistakes(project, packed, tmp_path, command):
    done = command("pack", project)
    assert done.returncode == 2
    assert "Run `modelkiln native build` first" in done.stderr
    assert not (project / "build").exists()
    with pytest.raises(InputError, match="'cuda' is not built"):
        packed(variants=["cuda"])
    with pytest.raises(InputError, match="jobs must be"):
        packed(jobs=0)
    (tmp_path / "mine" / HERE).mkdir(parents=True)
    (tmp_path / "mine" / HERE / "notes.txt").write_text("keep")
    with pytest.raises(OutputError, match="modelkiln did not write it"):
        packed("mine")


def test_one_variant_may_be_named_without_a_list(packed):
    assert [path.name for path in packed(variants="cpu").glob("*.gz")] == ["sample-dot-cpu.tar.gz"]
