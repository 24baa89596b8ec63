"""The example's libraries: what they hold, and what they compute."""

import json
import os
import subprocess
import sys

import numpy as np
from toolchain_example import AMD_TARGETS, amd_code, cuda_code, section, variant_of

from modelkiln.contract.variants import usable_variants
from modelkiln.nativebuild.inventory import built_variants

SPIRV_MAGIC = b"\x03\x02\x23\x07"
RUN = """
import sys
from pathlib import Path
import numpy as np, kernels, tvm_ffi

source, backend, folder = map(Path, sys.argv[1:])
if source.suffix == ".so":
    module = tvm_ffi.load_module(source)
else:
    module = kernels.get_local_kernel(source, backend=backend.name)
x, weight = np.load(folder / "x.npy"), np.load(folder / "weight.npy")
out = np.full_like(x, np.nan)
module.rms_norm(out, x, weight, 1e-3)
np.save(folder / "out.npy", out)
print(module.variant())
"""


def checked_run(source, backend, folder, **environment):
    """Runs the kernel in a new process, compares it with NumPy, and gives the variant that ran."""
    random = np.random.default_rng(0)
    x = random.normal(size=(5, 333)).astype(np.float32)  # no multiple of a vector or a work group
    weight = random.normal(size=333).astype(np.float32)
    np.save(folder / "x.npy", x)
    np.save(folder / "weight.npy", weight)
    command = [sys.executable, "-c", RUN, source, backend, folder]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    wide = x.astype(np.float64)
    expected = wide / np.sqrt(np.mean(wide**2, axis=1, keepdims=True) + 1e-3) * weight
    np.testing.assert_allclose(np.load(folder / "out.npy"), expected, rtol=1e-5)
    return done.stdout.strip()


def test_every_back_end_is_built(example):
    words = [sys.executable, "-m", "modelkiln.nativebuild", "list", example, "--json"]
    rows = json.loads(subprocess.check_output(words))
    built = {row["backend"]: row["name"] for row in rows if row["state"] == "built"}
    assert list(built) == ["cuda", "rocm", "oneapi", "cpu"]
    assert built["cuda"] == "cuda_v" + variant_of(example, "cuda")[0].fields["toolkit_version"][:2]
    assert len([one for one in built_variants(example) if one.backend == "cpu"]) >= 3


def test_the_cuda_library_holds_the_architectures_asked_for(example):
    variant, library = variant_of(example, "cuda")
    assert cuda_code(library) == {"sm_75", "sm_86", "sm_90", "compute_90"}
    assert variant.fields["architectures"] == ["7.5", "8.6", "9.0+PTX"]


def test_the_rocm_library_holds_the_targets_asked_for(example):
    variant, library = variant_of(example, "rocm")
    assert amd_code(library) == set(AMD_TARGETS) == set(variant.fields["architectures"])


def test_oneapi_is_built_by_icpx_and_optimised_whatever_cxx_and_g_say(example):
    _, library = variant_of(example, "oneapi")
    assert SPIRV_MAGIC in library.read_bytes()
    assert b"Intel(R) oneAPI DPC++" in section(library, ".comment")
    ninja = (example / "build/.modelkiln/trees/oneapi/build.ninja").read_text()
    flags = [line.split() for line in ninja.splitlines() if line.startswith("  FLAGS = ")]
    assert flags
    assert all("-g" in words and "-O3" in words for words in flags)
    assert b"Intel" not in section(variant_of(example, "cpu")[1], ".comment")


def test_kernels_loads_the_best_tier_and_every_tier_matches_numpy(example, tmp_path):
    tiers = usable_variants(variant_of(example, "cpu")[0].folder.parent)
    assert checked_run(example, "cpu", tmp_path) == tiers[0].name
    for tier in tiers[1:]:
        assert checked_run(tier.library, "cpu", tmp_path) == tier.name


def test_the_sycl_kernel_matches_numpy(example, oneapi_root, tmp_path):
    """With no device it throws, so a run time that finds none fails this test."""
    variant, library = variant_of(example, "oneapi")
    folders = os.pathsep.join([*variant.fields["runtime_dirs"], str(oneapi_root / "lib")])
    assert checked_run(library, "xpu", tmp_path, LD_LIBRARY_PATH=folders) == "oneapi"
