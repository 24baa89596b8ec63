"""The example's payloads, in another folder and with no toolkit on the library path."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from modelkiln.contract.payloads import read_payloads
from modelkiln.nativebuild import pack
from modelkiln.nativebuild.inventory import built_variants

MAPPED = """
with open("/proc/self/maps") as maps:
    mapped = sorted({line.split(maxsplit=5)[5].strip() for line in maps if ".so" in line})
"""
RUN = f"""
import json, sys
from modelkiln.contract import load_payload
loaded = load_payload(*sys.argv[1:])
import numpy as np
x = np.arange(3 * 100, dtype="f").reshape(3, 100)
out = loaded.library.rms_norm(np.empty_like(x), x, x[1].copy(), 0.0)
{MAPPED}
print(json.dumps([loaded.variant, loaded.passed_over, out.tolist(), mapped]))
"""
OPEN = f"""
import ctypes, json, sys, tvm_ffi
for path in sys.argv[1:]:
    ctypes.CDLL(path)
{MAPPED}
print(json.dumps(mapped))
"""


@pytest.fixture(scope="module")
def moved(example, tmp_path_factory):
    root = tmp_path_factory.mktemp("payloads")
    (folder,) = pack(example, root / "dist")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MODELKILN_CACHE", str(root / "cache"))
        yield folder.rename(root / "another folder")


def python(script, *arguments, status=0, **settings):
    kept = {name: os.environ[name] for name in ("PATH", "MODELKILN_CACHE")}
    words = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(words, env=kept | settings, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stderr if status else json.loads(done.stdout)


def assert_normalised(rows):
    x = np.arange(300.0).reshape(3, 100)
    np.testing.assert_allclose(rows, x / np.sqrt((x * x).mean(1, keepdims=True)) * x[1], 1e-5)


def payload_of(folder, backend):
    return next(one for one in read_payloads(folder) if one.variant.backend == backend)


def names_in(archive):
    with tarfile.open(archive) as members:
        return {Path(name).name for name in members.getnames()}


def drivers(oneapi_root):
    return {"OCL_ICD_VENDORS": str(oneapi_root / "etc/OpenCL/vendors")}


def test_oneapi_runs_on_the_run_time_that_it_carries(moved, oneapi_root):
    variant, _, rows, mapped = python(RUN, moved, "oneapi", **drivers(oneapi_root))
    assert variant == "oneapi"
    assert_normalised(rows)
    for name in ("libsycl.so", "libur_loader.so", "libur_adapter_opencl.so", "_rms_norm_xpu"):
        (path,) = (Path(path) for path in mapped if name in path)
        assert path.is_relative_to(payload_of(moved, "oneapi").root)


def test_a_driver_that_does_not_load_is_named(moved, tmp_path):
    (tmp_path / "gone.icd").write_text("libgone.so\n")
    error = python(RUN, moved, "oneapi", status=1, OCL_ICD_VENDORS=str(tmp_path))
    assert "finds no device" in error
    assert "the OpenCL driver libgone.so does not load" in error


def test_with_no_gpu_the_best_cpu_tier_runs_and_each_other_has_a_reason(moved, oneapi_root):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}
    hidden["ONEAPI_DEVICE_SELECTOR"] = "*:cpu"
    variant, passed_over, rows, _ = python(RUN, moved, **hidden, **drivers(oneapi_root))
    order = [one.variant.name for one in read_payloads(moved)]
    assert [name.partition("_")[0] for name in order[:4]] == ["cuda", "rocm", "oneapi", "cpu"]
    assert [reason.split()[0] for reason in passed_over] == order[: order.index(variant)]
    assert "finds no GPU" in passed_over[2]
    assert all("which this CPU lacks" in reason for reason in passed_over[3:])
    assert_normalised(rows)


@pytest.mark.parametrize(("backend", "runtime"), [("cuda", "libcudart"), ("rocm", "libamdhip64")])
def test_a_gpu_library_opens_with_the_run_time_beside_it(moved, backend, runtime):
    payload = payload_of(moved, backend)
    payload.unpack()
    mapped = python(OPEN, payload.variant.device_probe, payload.variant.library)
    (path,) = (Path(path) for path in mapped if runtime in path)
    assert path.parent == payload.variant.library.parent


def test_only_rocm_has_its_run_time_apart(moved):
    own, runtime = map(names_in, payload_of(moved, "rocm").archives)
    assert [any("libamdhip64" in name for name in one) for one in (own, runtime)] == [False, True]
    assert [len(payload_of(moved, one).archives) for one in ("cpu", "cuda", "oneapi")] == [1, 1, 1]


def test_no_driver_libc_or_toolkit_path_is_carried(moved, example):
    names = {name.partition(".so")[0] for one in moved.glob("*.tar.gz") for name in names_in(one)}
    assert {"libcudart", "libamdhip64", "libsycl"} <= names
    assert not names & {"libc", "libm", "libstdc++", "libcuda", "libdrm", "libintelocl"}
    for built in built_variants(example):
        if built.backend != "cpu":
            payload = payload_of(moved, built.backend)
            payload.unpack()
            libraries = payload.variant.library.parent.glob("*.so*")
            listing = subprocess.check_output(["readelf", "--dynamic", *libraries], text=True)
            paths = {line.split("[")[1] for line in listing.splitlines() if "PATH)" in line}
            assert paths == {"$ORIGIN]"}
