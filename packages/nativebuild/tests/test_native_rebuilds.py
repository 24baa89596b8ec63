"""Second builds: the stamp, patches, the compiler cache, and a failure in one variant."""

import ctypes
import json
import platform
import shutil
import subprocess
import sys

import pytest

from modelkiln.contract import InputError, ToolError
from modelkiln.contract.variants import choose_variant, find_variants
from modelkiln.nativebuild import build, building

WIDER = "cpu_avx2" if platform.machine() == "x86_64" else "cpu_dotprod"
VALUE = '#include "api.h"\n#include "value.h"\nEXPORT int value() { return VALUE; }\n'
PATCH = """--- a/csrc/value.h
+++ b/csrc/value.h
@@ -1 +1 @@
-#define VALUE {}
+#define VALUE {}
"""
IMPORTS = """
import sys
from modelkiln.nativebuild.commands import main
try:
    main()
finally:
    print([name for name in ("pydantic", "jinja2", "cmake", "filelock") if name in sys.modules])
"""


@pytest.fixture
def value(project, tmp_path_factory):
    """Builds the baseline tier, and gives what its function returns."""
    (project / "csrc/value.cpp").write_text(VALUE)

    def value(**options):
        library = choose_variant(build(project, cpu_target="cpu", **options), "cpu").library
        return ctypes.CDLL(shutil.copy(library, tmp_path_factory.mktemp("loaded"))).value()

    return value


def test_no_change_means_no_work_and_every_change_is_seen(project, value, tmp_path, monkeypatch):
    header = tmp_path / "outside/value.h"
    header.parent.mkdir()
    header.write_text("#define VALUE 1\n")
    monkeypatch.setenv("CXXFLAGS", f"-isystem {header.parent}")
    (project / "build.log").touch()
    assert value() == 1
    (project / "build.log").write_text("no input")
    words = [sys.executable, "-c", IMPORTS, "build", project, "--cpu-target", "cpu"]
    again = subprocess.run(words, capture_output=True, text=True, check=True)
    assert again.stderr == "Nothing has changed since the last build.\n"
    assert again.stdout == f"{project / 'build/variants'}\n[]\n"

    header.write_text("#define VALUE 2\n")
    assert value() == 2
    (project / "build/variants/cpu/libsample_dot.so").unlink()
    assert value() == 2

    publish = building.publish

    def edit_meanwhile(*arguments):
        header.write_text("#define VALUE 4\n")
        return publish(*arguments)

    header.write_text("#define VALUE 3\n")
    with monkeypatch.context() as patch:
        patch.setattr(building, "publish", edit_meanwhile)
        assert value() == 3
    assert value() == 4


def test_definitions_reach_cmake_and_leave_with_their_flag(project, value):
    (project / "csrc/value.h").write_text("#ifndef VALUE\n#define VALUE 1\n#endif\n")
    assert value(defs={"cpu": ["-DCMAKE_CXX_FLAGS=-DVALUE=7"]}) == 7
    assert value() == 1
    for _ in range(2):
        with pytest.raises(ToolError, match="Nothing in the cpu build reads CMAKE_CXX_FLAG\\."):
            value(defs={"cpu": ["-DCMAKE_CXX_FLAG=-DVALUE=7"]})


@pytest.mark.parametrize("program", ["patch", "git"])
def test_patches_apply_in_order_to_a_copy(project, edit, value, monkeypatch, program):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    if program == "git":
        subprocess.run(["git", "init", "-q", project], check=True)
        which = shutil.which
        monkeypatch.setattr(shutil, "which", lambda x, **k: None if x == "patch" else which(x, **k))
    edit('[modelkiln]\npatches = ["patches/*.patch"]')
    (project / "csrc/value.h").write_text("#define VALUE 1\n")
    (project / "patches").mkdir()
    (project / "patches/1.patch").write_text(PATCH.format(1, 2))
    (project / "patches/2.patch").write_text(PATCH.format(2, 3).rstrip())
    assert value() == 3
    untouched = next(project.glob("build/.modelkiln/trees/cpu/CMakeFiles/**/dot.cpp.o"))
    compiled = untouched.stat().st_mtime_ns
    (project / "patches/2.patch").unlink()
    assert value() == 2
    assert untouched.stat().st_mtime_ns == compiled
    (project / "csrc/value.cpp").write_text(VALUE.replace("return ", "return 10 * "))
    assert value() == 20
    (project / "patches/2.patch").write_text(PATCH.format(8, 9))
    with pytest.raises(InputError, match=r"(?s)2\.patch does not apply.*value\.h"):
        value()
    (project / "patches/2.patch").write_text("")
    with pytest.raises(InputError, match=r"2\.patch is empty"):
        value()
    assert (project / "csrc/value.h").read_text() == "#define VALUE 1\n"


@pytest.mark.skipif(not shutil.which("ccache"), reason="needs ccache")
def test_ccache_is_used_when_it_is_there(project, tmp_path, monkeypatch):
    monkeypatch.delenv("MODELKILN_COMPILER_CACHE")
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "ccache"))
    log = tmp_path / "log"
    monkeypatch.setenv("CCACHE_STATSLOG", str(log))
    for _ in range(2):
        shutil.rmtree(project / "build", ignore_errors=True)
        log.write_text("")
        build(project, variants=["cpu"])
    assert "cache_hit" in log.read_text().partition("dot.cpp\n")[2].partition("#")[0]


def test_a_failure_leaves_the_other_variants_usable(project, command):
    source = project / "csrc/wide.cpp"
    source.write_text("#if __AVX2__ || __ARM_FEATURE_DOTPROD\nint x = undeclared;\n#endif\n")
    done = command("build", project, "--variant", WIDER, "--variant", "cpu")
    assert done.returncode == 2
    heading, line, said = done.stderr.partition("error: ")[2].split("\n", 2)
    assert heading.startswith(f"Building {WIDER} failed.")
    assert line.endswith("wide.cpp'")
    assert "undeclared" in said
    assert "built and usable: cpu." in said
    (usable,) = find_variants(project / "build/variants")
    assert ctypes.CDLL(str(usable.library)).dot(b"\2", b"\3", 1) == 6

    def states():
        rows = json.loads(command("list", project, "--json").stdout)
        return {x["name"]: x["state"] for x in rows if x["machine"] == platform.machine()}

    assert states().items() >= {"cpu": "built", WIDER: "not built"}.items()
    (project / "csrc/api.h").write_text("// changed\n")
    assert states()["cpu"] == "stale"
