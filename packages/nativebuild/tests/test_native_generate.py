import tomllib

import pytest

from modelkiln import nativebuild
from modelkiln.contract.errors import InputError, OutputError, UnsupportedError
from modelkiln.nativebuild import generate


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }


def test_public_names():
    assert nativebuild.__all__ == ["build", "generate"]


def test_output_is_the_same_wherever_the_project_is(project):
    assert project / "CMakeLists.txt" in generate(project)
    moved = project.rename(project.with_name("elsewhere"))
    assert generate(moved) == []
    assert generate(moved / "build.toml") == []


def test_default_id_follows_the_sources_and_a_given_one_does_not(project):
    source = project / "csrc/dot.cpp"
    for ops_id, changed in ((None, [project / "CMakeLists.txt"]), ("v1", [])):
        generate(project, ops_id=ops_id)
        source.write_text(source.read_text() + "\n")
        assert generate(project, ops_id=ops_id) == changed
    with pytest.raises(InputError, match="'a b' should be"):
        generate(project, ops_id="a b")


def test_check_notices_a_new_source_and_writes_nothing(project, command):
    arguments = ["generate", project, "--cmake-only", "--ops-id", "v1"]
    assert str(project / "CMakeLists.txt") in command(*arguments).stdout
    assert not (project / "pyproject.toml").exists()
    assert command(*arguments, "--check").returncode == 0
    (project / "csrc/more.cpp").touch()
    before = contents(project)
    stale = command(*arguments, "--check")
    assert stale.returncode == 2
    assert "CMakeLists.txt" in stale.stderr
    assert "Traceback" not in stale.stderr
    assert contents(project) == before


@pytest.mark.parametrize("name", ["CMakeLists.txt", "pyproject.toml", "cmake/probe.cpp"])
@pytest.mark.parametrize("generated_first", [False, True])
def test_a_users_file_is_never_replaced(project, name, generated_first):
    if generated_first:
        generate(project)
    (project / "cmake").mkdir(exist_ok=True)
    with (project / name).open("a") as file:
        file.write("# mine\n")
    before = contents(project)
    with pytest.raises(OutputError, match=name):
        generate(project, ops_id="other")
    assert contents(project) == before


def test_metadata_reaches_pyproject(project, edit):
    edit("version = 1", 'version = 3\npython-depends = ["numpy"]\nsource = "https://a.test/b"')
    edit('[general.hub]\nrepo-id = "owner/sample"')
    generate(project)
    settings = tomllib.loads((project / "pyproject.toml").read_text())
    assert settings["project"] == {
        "name": "sample-dot",
        "version": "3",
        "license": {"text": "Apache-2.0"},
        "dependencies": ["numpy"],
        "urls": {"Source": "https://a.test/b"},
    }
    assert settings["tool"]["modelkiln"]["hub"] == {"repo-id": "owner/sample"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(project, encoding):
    generate(project)
    path = project / "build.toml"
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert generate(project) == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cxx-flags", "cxx_flags", r"line 12: kernel.dot.cxx_flags .* Did you mean 'cxx-flags'"),
        ("src =", "scr =", r"line 10: kernel.dot.scr is not a known key"),
        ('name = "sample-dot"', "", r"line 1: general lacks 'name'"),
        ("sample-dot", "Sample_Dot", r"line 2: general.name: .* lower case"),
        ("version = 1", "version = ", r"not valid TOML.*line 3"),
        ('["csrc/*.cpp"]', '"csrc/dot.cpp"', r"line 10: .* expected a list"),
        ('["csrc/*.cpp"]', "[]", r"kernel.dot.src is empty"),
        ("csrc/*.cpp", "csrc/missing.cpp", r"line 10: .* matches no file"),
        ("csrc/*.cpp", "csrc/*.h", r"nothing to compile"),
        ("csrc/*.cpp", "*.toml", r"build.toml is not a C\+\+ source"),
        ("csrc/*.cpp", "../dot.cpp", r"inside the project"),
        ("csrc/*.cpp", r"csrc\\dot.cpp", r"backslash"),
        ('["csrc"]', '["inc"]', r"line 11: .* not a folder"),
        ("-Wall", "-march=native", r"clash with each tier"),
        ("-Wall", "-DA=1;2", r"Leave out ';'"),
        ('[modelkiln]\ncpu-tiers = ["cpu-avx2"]', None, r"Did you mean 'cpu_avx2'"),
        ('[modelkiln.library]\nlink = ["thread"]', None, r"Did you mean 'threads'"),
    ],
)
def test_a_mistake_is_explained(project, edit, old, new, message):
    edit(old, new)
    before = contents(project)
    with pytest.raises(InputError, match=message):
        generate(project)
    assert contents(project) == before


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ('backends = ["cpu"]', 'backends = ["cpu", "rocm"]', "rocm"),
        ('backend = "cpu"', 'backend = "cuda"\ncuda-flags = []', "cuda back end"),
        ("depends = []", 'depends = ["cutlass"]', "cutlass"),
        ("version = 1", "edition = 6", "edition 6"),
        ('[tvm-ffi]\nsrc = ["a.cpp"]', None, "tvm-ffi"),
        ('[general.cuda]\nminver = "12"', None, "general.cuda"),
    ],
)
def test_what_cannot_be_built_is_refused_by_name(project, edit, old, new, name):
    edit(old, new)
    with pytest.raises(UnsupportedError, match=name):
        generate(project)


def test_a_folder_without_build_toml(tmp_path):
    with pytest.raises(InputError, match=r"There is no .*build\.toml"):
        generate(tmp_path)
