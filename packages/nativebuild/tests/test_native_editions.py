"""Projects as `kernels` users write them, and as `init` starts them. Nothing is compiled."""

import tomllib

import pytest

from modelkiln.contract.errors import InputError, OutputError
from modelkiln.nativebuild import generate, init
from modelkiln.nativebuild.project import Project

KERNELS = """
[tvm-ffi]
src = ["tvm-ffi-ext/binding.cpp"]

[kernel.host]
{key} = "{prefix}cpu"
depends = []
src = ["csrc/scale_cpu.cpp", "csrc/scale.h"]

[kernel.device]
{key} = "{prefix}cuda"
depends = ["torch"]
src = ["csrc/scale_gpu.cu"]
cuda-capabilities = ["8.0", "9.0a"]
cuda-flags = ["--use_fast_math"]
"""
CURRENT = 'name = "my-scale"\nversion = 0\nlicense = "MIT"\nbackends = ["cuda", "cpu"]\n'
BOUNDS = '[general.cuda]\nminver = "12.4"\n'
EDITIONS = {
    2: 'name = "my_scale"\nuniversal = false\ncuda-minver = "12.4"\n',
    3: f'name = "my-scale"\nbackends = ["cpu", "cuda"]\n{BOUNDS}',
    4: CURRENT + BOUNDS,
    5: f"{CURRENT}edition = 5\n{BOUNDS}",
    6: f'{CURRENT}edition = 6\nbuild-layout = "files"\n{BOUNDS}',
}


@pytest.fixture
def started(tmp_path):
    init(tmp_path / "My_Scale", backends=["cuda", "cpu", "oneapi"])
    return tmp_path / "My_Scale"


def write(root, edition, more=""):
    spelling = {"key": "language", "prefix": "cpp-"} if edition > 5 else {"key": "backend"}
    kernels = KERNELS.format_map({"prefix": ""} | spelling)
    (root / "build.toml").write_text(f"[general]\n{EDITIONS[edition]}{kernels}{more}")


@pytest.mark.parametrize("edition", EDITIONS)
def test_every_edition_means_the_same(started, edition):
    write(started, edition)
    project = Project.load(started)
    assert (project.python_name, project.binding) == ("my_scale", "tvm-ffi")
    assert project.backends == ("cpu", "cuda")
    assert project.config.general.cuda.minver == "12.4"
    assert list(project.kernels_of("cpu")) == ["host"]
    device = project.kernels_of("cuda")["device"]
    assert (device.architectures, device.device_flags) == (("8.0", "9.0a"), ("--use_fast_math",))
    assert started / "cmake/cuda.cmake" in generate(started)


def test_torch_and_metal_are_skipped_by_name(started, command):
    metal = '[kernel.apple]\nbackend = "metal"\ndepends = ["metal-cpp"]\nsrc = ["absent.mm"]\n'
    write(started, 5, f'{metal}[torch]\nsrc = ["absent.cpp"]\n')
    path = started / "build.toml"
    path.write_text(path.read_text().replace('"cuda", "cpu"', '"cuda", "cpu", "metal"'))
    done = command("generate", started, "--quiet")
    assert done.returncode == 0, done.stderr
    said = " ".join(done.stderr.split())
    for name in ("the metal back end of", "kernel.apple:", "torch:", "kernel.device.depends:"):
        assert name in said
    assert "absent" not in (started / "CMakeLists.txt").read_text()


def test_sycl_tla_costs_only_its_own_back_end(started, caplog):
    path = started / "build.toml"
    xpu = '[kernel.xe]\nbackend = "xpu"\ndepends = ["sycl_tla"]\nsrc = ["csrc/scale_sycl.cpp"]\n'
    path.write_text(path.read_text() + xpu)
    assert Project.load(started).backends == ("cpu", "cuda")
    assert "sycl_tla is not supported" in caplog.text


def test_kernels_that_share_a_source_compile_it_once_unless_their_flags_differ(project, edit):
    (project / "other.cpp").touch()
    edit('[kernel.other]\nbackend = "cpu"\ndepends = []\nsrc = ["other.cpp", "csrc/dot.cpp"]')
    edit('include = ["csrc"]\ncxx-flags = [ "-Wall"]')
    assert Project.load(project).kernels["other"].compiled == ["other.cpp"]
    edit('[ "-Wall"]', '["-DOTHER"]')
    assert Project.load(project).kernels["other"].compiled == ["other.cpp", "csrc/dot.cpp"]


def test_each_back_end_has_an_extra(started):
    with (started / "build.toml").open("a") as file:
        file.write('[general.cuda]\npython-depends = ["nvidia-cutlass-dsl"]\n')
        file.write('[general.xpu]\npython-depends = ["onednn"]\n')
    generate(started)
    settings = tomllib.loads((started / "pyproject.toml").read_text())
    assert settings["project"]["dependencies"] == ["apache-tvm-ffi"]
    assert settings["project"]["optional-dependencies"] == {
        "cpu": [],
        "cuda": ["nvidia-cutlass-dsl"],
        "xpu": ["onednn-devel"],
    }
    assert not any("modelkiln" in name for name in settings["build-system"]["requires"])


def test_a_shipped_file_may_not_take_a_name_that_the_build_writes(started):
    (started / "tvm-ffi-ext/my_scale/variants").mkdir()
    (started / "tvm-ffi-ext/my_scale/variants/a.py").touch()
    with pytest.raises(InputError, match=r"Rename tvm-ffi-ext/my_scale/variants/a\.py"):
        generate(started)


def test_init_replaces_nothing(tmp_path, command):
    (tmp_path / ".gitignore").write_text("mine")
    (tmp_path / "csrc").mkdir()
    (tmp_path / "csrc/scale.h").write_text("mine")
    with pytest.raises(OutputError, match=r"scale\.h exists"):
        init(tmp_path, name="a")
    assert not (tmp_path / "build.toml").exists()
    (tmp_path / "csrc/scale.h").unlink()
    done = command("init", tmp_path, "--name", "a", "--binding", "c", "--backend", "rocm")
    assert str(tmp_path / "csrc/scale_gpu.cu") in done.stdout
    assert (tmp_path / ".gitignore").read_text() == "mine"
    project = Project.load(tmp_path)
    assert (project.binding, project.backends) == ("c", ("rocm",))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "3d"}, "Give one with --name"),
        ({"binding": "pybind"}, "Did you mean 'pybind11'"),
        ({"backends": ["metal"]}, "'metal' is not a back end"),
    ],
)
def test_init_refuses_before_it_writes(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        init(tmp_path / "new", **arguments)
    assert not (tmp_path / "new").exists()
