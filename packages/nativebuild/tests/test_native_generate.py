import subprocess
import tomllib

import pytest

from modelkiln.contract.errors import InputError, OutputError, UnsupportedError
from modelkiln.nativebuild import generate


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }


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


def test_in_git_the_id_is_the_last_commit_of_the_inputs(project):
    def git(*arguments):
        words = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
        words += ["-c", "commit.gpgsign=false", *arguments]
        return subprocess.run(words, cwd=project, check=True, capture_output=True, text=True).stdout

    def commit():
        git("add", ".")
        git("commit", "--message", "Change")
        return git("rev-parse", "HEAD")[:7]

    def generated_id():
        generate(project)
        return (project / "CMakeLists.txt").read_text().split('MODELKILN_ID "')[1].split('"')[0]

    outside = generated_id()
    git("init")
    assert generated_id() == outside
    first = commit()
    generate(project, check=True)  # a commit changes no input, so nothing has become stale
    assert generated_id() == first
    assert commit() != first
    assert generated_id() == first

    source, edited = project / "csrc/dot.cpp", set()
    for _ in range(2):
        source.write_text(source.read_text() + "\n")
        with pytest.raises(OutputError, match=r"CMakeLists\.txt"):
            generate(project, check=True)
        edited.add(generated_id())
    assert len(edited) == 2
    assert all(one.startswith(f"{first}_dirty_") for one in edited)


def test_helpers_of_a_dropped_back_end_go_unless_they_were_edited(project, edit):
    original = (project / "build.toml").read_text()
    edit('["cpu"]', '["cpu", "cuda"]')
    edit('[kernel.gpu]\nbackend = "cuda"\ndepends = []\nsrc = ["csrc/dot.cpp"]')
    generate(project)
    with (project / "cmake/gpu.cmake").open("a") as file:
        file.write("# mine\n")
    (project / "build.toml").write_text(original)
    assert project / "cmake/cuda.cmake" in generate(project)
    assert not (project / "cmake/cuda.cmake").exists()
    assert (project / "cmake/gpu.cmake").read_text().endswith("# mine\n")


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
        "optional-dependencies": {"cpu": []},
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
        ("csrc/*.cpp", "*.toml", r"nothing to compile"),
        ("csrc/*.cpp", "../dot.cpp", r"inside the project"),
        ("csrc/*.cpp", r"csrc\\dot.cpp", r"backslash"),
        ('["csrc"]', '["inc"]', r"line 11: .* not a folder"),
        (
            '[modelkiln.pybind11]\ncxx-flags = ["-march=native"]\nname = "a"\nsrc = ["a"]',
            None,
            "clash",
        ),
        ("version = 1", 'kernel-depends = [{ repo-id = "a/b" }]', r"line 3: .* or a revision"),
        ("-Wall", "-DA=1;2", r"Leave out ';'"),
        ('[modelkiln]\ncpu-tiers = ["cpu-avx2"]', None, r"Did you mean 'cpu_avx2'"),
        ('["cpu"]', '["cpu", "oneapi"]', r"line 5: .* Did you mean 'xpu'"),
        ('["cpu"]', '["cpu", "rocm"]', r"line 5: .* no kernel for rocm"),
        ('backend = "cpu"', "", r"line 7: kernel.dot lacks 'backend'"),
        ('backend = "cpu"', 'language = "cpp-cpu"\nbackend = "cuda"', r"line 8: .* contradicts"),
        ("cxx-flags", "cuda-flags", r"line 12: .* is for cuda kernels"),
        ("version = 1", "edition = 5", r"lacks 'version', which edition 5 requires"),
        ('cuda-capabilities = ["86"]', None, r"line 14: .* should be such as 8.6"),
        ('[general.cuda]\nminvers = "12"', None, r"line 15: .* Did you mean 'minver'"),
        ('[general.cuda]\nminver = "13"\nmaxver = "12.8"', None, r"line 15: .* above its maxver"),
        ("[tvm_ffi]", None, r"line 14: .* Did you mean 'tvm-ffi'"),
        ("[tvm-ffi]", None, r"no .*tvm-ffi-ext/sample_dot/__init__.py"),
        ("[tvm-ffi]\n[pybind11]", None, r"line 15: .* not both"),
        ('[modelkiln]\npatches = ["a.patch"]', None, r"line 15: .* matches no file"),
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
        ('backends = ["cpu"]', 'backends = ["metal"]', "line 5: .* metal back end"),
        ('backend = "cpu"', 'language = "rust-cpu"\ncargo-manifest = "a"', "rust-cpu"),
        ("depends = []", 'depends = ["cutlass"]', "cutlass"),
        ("version = 1", "edition = 7", "edition 7"),
        ("version = 1", "universal = true", "universal"),
        ("version = 1", 'kernel-depends = [{ repo-id = "a/b", version = 1 }]', "kernel-depends"),
        ('[torch]\nsrc = ["a.cpp"]', None, r"line 14: torch is not supported.*\[tvm-ffi\]"),
        ("[torch-noarch]", None, "torch-noarch"),
    ],
)
def test_what_cannot_be_built_is_refused_by_name(project, edit, old, new, name):
    edit(old, new)
    with pytest.raises(UnsupportedError, match=name):
        generate(project)


def test_a_folder_without_build_toml(tmp_path):
    with pytest.raises(InputError, match=r"There is no .*build\.toml"):
        generate(tmp_path)
