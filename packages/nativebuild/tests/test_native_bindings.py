"""A started project through pip, in an environment that has no modelkiln, and then loaded."""

import importlib.util
import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest

from modelkiln.contract.variants import cpu_features
from modelkiln.nativebuild import generate, init

X86 = platform.machine() == "x86_64"
WIDER, FEATURE = ("cpu_avx2", "avx2") if X86 else ("cpu_dotprod", "dotprod")
X = np.linspace(-3, 3, 37, dtype=np.float32)
KERNEL_DEPENDS = 'kernel-depends = [{ repo-id = "local/helper", version = 1 }]'
PATCH = """\
--- a/csrc/sign.h
+++ b/csrc/sign.h
@@ -1 +1 @@
-#define SIGN -1
+#define SIGN 1
"""
USE = """
import importlib.util, json, sys
import numpy as np
{load}
x = np.linspace(-3, 3, 37, dtype=np.float32)
scaled = module.scale(np.empty_like(x), x, 1.5).tolist()
assert importlib.util.find_spec("modelkiln") is None
print(json.dumps([module.variant, scaled]))
"""


def run(*words):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(words, env=environment, cwd="/", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """An environment with this one's packages, less modelkiln and the slow-loading torch."""
    root = tmp_path_factory.mktemp("environment")
    venv.create(root, symlinks=True)
    site = next(root.glob("lib/python*/site-packages"))
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not ("modelkiln" in path.name or path.suffix == ".pth" or path.name.startswith("torch")):
            (site / path.name).symlink_to(path)
    return root / "bin/python"


def install(python, root, binding):
    """Returns the installed package's folder. The kernel is right only if the patch applied."""
    init(root, binding=binding)
    name = root.name.lower().replace(" ", "_")
    package = root / f"{binding}-ext" / name
    (package / "tables").mkdir()
    for file in ("tables/a.json", "tables/b.txt", "_ops.py"):  # the last, of another generator
        (package / file).write_text("stale")
    (root / "csrc/sign.h").write_text("#define SIGN -1\n")
    (root / "sign.patch").write_text(PATCH)
    kernel, settings = root / "csrc/scale_cpu.cpp", root / "build.toml"
    kernel.write_text('#include "sign.h"\n' + kernel.read_text().replace("* f", "* SIGN * f"))
    text = settings.read_text().replace("include =", 'pyext = ["json"]\ninclude =')
    if binding == "tvm-ffi":
        text = text.replace("backends =", f"{KERNEL_DEPENDS}\nbackends =")
    settings.write_text(
        text + f'[modelkiln]\ncpu-tiers = ["cpu", "{WIDER}"]\npatches = ["*.patch"]\n'
    )
    generate(root, ops_id="v1.0")
    offline = ("--no-index", "--no-build-isolation", "--check-build-dependencies")
    run(python, "-m", "pip", "install", "--disable-pip-version-check", *offline, root)
    assert (root / "csrc/sign.h").read_text() == "#define SIGN -1\n"
    return next(python.parents[1].glob(f"lib/python*/site-packages/{name}"))


@pytest.fixture(scope="module")
def with_tvm_ffi(python, tmp_path_factory):
    return install(python, tmp_path_factory.mktemp("source") / "By ffi", "tvm-ffi")


@pytest.fixture(scope="module")
def with_pybind11(python, tmp_path_factory):
    return install(python, tmp_path_factory.mktemp("source") / "By pybind", "pybind11")


def best_tier(package):
    return WIDER if FEATURE in cpu_features(package / "variants") else "cpu"


@pytest.mark.parametrize("fixture", ["with_tvm_ffi", "with_pybind11"])
@pytest.mark.slow
def test_pip_installs_it_without_modelkiln(python, fixture, request):
    package = request.getfixturevalue(fixture)
    script = USE.format(load=f"import {package.name} as module")
    assert json.loads(run(python, "-c", script)) == [best_tier(package), (X * 1.5).tolist()]
    assert [path.name for path in package.glob("tables/*")] == ["a.json"]
    assert (package / f"variants/cpu/_{package.name}_cpu_v1_0.so").is_file()


def test_kernels_loads_it_and_gets_the_best_tier(python, with_tvm_ffi, tmp_path, monkeypatch):
    layout = f"build/tvm-ffi01-cpu-{platform.machine()}-linux"
    package = shutil.copytree(with_tvm_ffi, tmp_path / layout)
    helper = tmp_path / "helper" / layout
    helper.mkdir(parents=True)
    metadata = json.loads((package / "metadata.json").read_text())
    metadata |= {"name": "helper", "id": "helper", "kernel-depends": []}
    (helper / "metadata.json").write_text(json.dumps(metadata))
    (helper / "__init__.py").write_text("answer = 42\n")
    with (package / "__init__.py").open("a") as file:
        file.write("import kernels\nassert kernels.get_kernel_dep('local/helper').answer == 42\n")
    monkeypatch.setenv("LOCAL_KERNELS", f"local/helper={tmp_path / 'helper'}")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    load = "import kernels, pathlib\n"
    load += "module = kernels.get_local_kernel(pathlib.Path(sys.argv[1]), backend='cpu')\n"
    load += "assert (module._ops.has_torch, module.__name__) == (False, '_by_ffi_cpu_v1_0')\n"
    load += "assert module._ops.torch_add_op_namespace_prefix('a') == '_by_ffi_cpu_v1_0::a'"
    answer = json.loads(run(python, "-c", USE.format(load=load), tmp_path))
    assert answer == [best_tier(with_tvm_ffi), (X * 1.5).tolist()]


@pytest.fixture
def copy(with_pybind11, tmp_path):
    return shutil.copytree(with_pybind11, tmp_path / "some folder")


@pytest.fixture
def load(copy, monkeypatch, tmp_path):
    def load():
        spec = importlib.util.spec_from_file_location(tmp_path.name, copy / "__init__.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, spec.name, module)
        spec.loader.exec_module(module)
        np.testing.assert_array_equal(module.scale(np.empty_like(X), X, 2), X * 2)
        return module._ops

    return load


def describe(folder, **changes):
    path = folder / "variant.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_tier_that_the_cpu_lacks_is_never_opened(copy, load, recwarn):
    describe(copy / "variants" / WIDER, requires=["future"], library="absent.so")
    loaded = load()
    assert loaded.variant == "cpu"
    assert loaded.passed_over == [f"{WIDER} cannot be used: this CPU lacks future."]
    assert not recwarn


def test_a_damaged_tier_is_passed_over_with_a_warning(copy, load):
    describe(copy / "variants" / WIDER, requires=[])
    os.truncate(next(copy.glob(f"variants/{WIDER}/*.so")), 5000)
    with pytest.warns(RuntimeWarning, match=rf"{WIDER} cannot be used: .* truncated\. Using cpu"):
        assert load().variant == "cpu"


def test_a_named_tier_is_loaded_or_the_import_fails(copy, load, monkeypatch):
    monkeypatch.setenv("BY_PYBIND_VARIANT", "fastest")
    with pytest.raises(ImportError, match="BY_PYBIND_VARIANT is 'fastest', but"):
        load()
    describe(copy / "variants" / WIDER, requires=["future"])
    monkeypatch.setenv("BY_PYBIND_VARIANT", WIDER)
    with pytest.raises(ImportError, match="lacks future"):
        load()
    describe(copy / "variants" / WIDER, requires=[])
    monkeypatch.setenv("BY_PYBIND_VARIANT", "cpu")
    assert load().variant == "cpu"


@pytest.fixture(scope="module")
def device_probe(tmp_path_factory):
    """Reports the one device that $DEVICE describes, or none."""
    library = tmp_path_factory.mktemp("probe") / "devices.so"
    source = """#include <cstdio>\n#include <cstdlib>
    extern "C" int modelkiln_devices(char* text, int size) {
      const char* device = std::getenv("DEVICE");
      std::snprintf(text, size, *device ? "%s\\tmock" : "%sno driver", device);
      return *device != 0;
    }"""
    words = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", library]
    subprocess.run(words, input=source, text=True, check=True)
    return library


@pytest.mark.filterwarnings("ignore:gpu cannot be used")
@pytest.mark.parametrize(
    ("backend", "code", "device", "reason"),
    [
        ("cuda", "8.0", "8.6", None),
        ("cuda", "8.0+PTX", "12.0", None),
        ("cuda", "8.6", "9.0", "built for 8.6, and finds only 9.0"),
        ("cuda", "10.0a", "10.3", "finds only 10.3"),
        ("cuda", "8.0", "", "finds no device (no driver)"),
        ("rocm", "gfx90a", "gfx90a:sramecc+:xnack-", None),
        ("rocm", "gfx90a:xnack+", "gfx90a:sramecc+:xnack-", "finds only gfx90a"),
        ("oneapi", "spir64", "gpu", None),
        ("oneapi", "spir64", "cpu", "finds only cpu"),
    ],
)
def test_a_gpu_variant_is_taken_only_with_a_device_for_it(
    copy, load, device_probe, monkeypatch, backend, code, device, reason
):
    gpu = shutil.copytree(copy / "variants/cpu", copy / "variants/gpu")
    shutil.copy(device_probe, gpu)
    describe(gpu, backend=backend, architectures=[code], device_probe="devices.so", priority=1000)
    monkeypatch.setenv("DEVICE", device)
    loaded = load()
    assert loaded.variant == (best_tier(copy) if reason else "gpu")
    assert reason is None or reason in loaded.passed_over[0]
