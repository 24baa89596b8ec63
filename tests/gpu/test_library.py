"""What the runner's library holds, and what it does with no GPU. These run on any machine."""

import json
import os
import re
import subprocess
import sys

import pytest
from elftools.elf.elffile import ELFFile
from engine_graphs import decoder
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from toolchain_example import amd_code, cuda_code

from modelkiln.engine import build
from modelkiln.engine.runners import abi
from modelkiln.nativebuild.toolkits import cuda

NO_DEVICE = {
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "-1",
    "ONEAPI_DEVICE_SELECTOR": "!*:*",
}
REASONS = {
    "cuda": "needs NVIDIA's driver|finds no device",
    "rocm": "needs AMD's GPU driver|finds no device",
    "oneapi": "finds no device",
}
# Past the loader's own look for a driver, so that it is the runner that declines.
OPEN = """
import json, mmap, os, sys
from modelkiln.engine import _native
from modelkiln.engine.plan import Op, View
from modelkiln.engine.runners import abi

def refusal(call):
    try:
        call()
    except _native.Failure as failure:
        return failure.args[1]

runner, out = _native.Runner(os.fsencode(sys.argv[1])), View(0, 0, 32)
plan = (abi.pack_op(Op("hidden_in", out=out)), [32], mmap.mmap(-1, 1), out, 1, 1, 0, 1)
calls = (runner.device, lambda: _native.Session(runner, *plan), lambda: runner.measure_limits(1))
print(json.dumps([runner.name, runner.version, runner.has_device, list(map(refusal, calls))]))
"""


def listed(variable):
    return re.findall(r"[^,; ]+", os.environ[variable])


def test_it_has_code_for_each_architecture_that_it_declares(backend, installed):
    declared = set(installed.architectures)
    if backend == "cuda":
        spelled = [cuda.spelled(code, "") for code in listed("MODELKILN_CUDA_ARCHITECTURES")]
        asked = cuda.expand(cuda.find(), spelled, "")
        numbers = {code.removesuffix("+PTX").replace(".", ""): code for code in declared}
        expected = {f"sm_{number}" for number in numbers}
        expected |= {f"compute_{number}" for number, code in numbers.items() if "PTX" in code}
        assert cuda_code(installed.library) == expected
    elif backend == "rocm":
        asked = listed("MODELKILN_AMDGPU_TARGETS")
        assert amd_code(installed.library) == declared
    else:
        asked = ["spir64"]
        assert b"\x03\x02\x23\x07" in installed.library.read_bytes()  # SPIR-V's magic number
    assert declared and declared == set(asked)


def test_it_exports_the_entry_point_and_no_other_function_of_ours(installed):
    """HIP exports a handle for each kernel, but those are data."""
    with installed.library.open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        functions = (symbol for symbol in symbols if symbol["st_info"]["type"] == "STT_FUNC")
        defined = {symbol.name for symbol in functions if symbol["st_shndx"] != "SHN_UNDEF"}
    assert "modelkiln_runner" in defined
    assert not [name for name in defined if name.startswith(("_ZN2mk", "_ZNK2mk"))]


def test_it_loads_with_this_interface_and_declines_without_a_device(installed):
    words = [sys.executable, "-c", OPEN, installed.library]
    done = subprocess.run(words, env=os.environ | NO_DEVICE, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *identity, refusals = json.loads(done.stdout)
    assert identity == [installed.name, abi.VERSION, True]
    for reason in refusals:
        assert reason and "device" in reason.lower(), refusals


@pytest.fixture
def engine(tmp_path):
    """Made without torch, whose import would take longer than all these tests."""
    bundle = decoder(storage="q4").save(tmp_path / "bundle")
    words = WordLevel({f"w{index}": index for index in range(200)}, unk_token="w0")
    Tokenizer(words).save(str(bundle / "tokenizer.json"))
    return build(bundle, tmp_path / "engine")


def test_without_a_device_auto_goes_on_and_a_name_fails(modelkiln, engine, backend, installed):
    modelkiln.environment |= NO_DEVICE
    reason = f"{installed.name} ({REASONS[backend]})"
    generate = ("generate", engine, "w1", "--raw", "--max-tokens=2", "--json")
    done = modelkiln(*generate)
    runner = json.loads(done.stdout)["runner"]
    assert runner.startswith("cpu")
    assert re.search(f"{reason}.* Using {runner}\\.", done.stderr), done.stderr
    error = modelkiln(*generate, f"--runner={backend}", status=2).stderr
    assert re.search(f"The runner {reason}.* can run: {runner}", error), error
