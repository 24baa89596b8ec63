"""onnxruntime's execution providers: what each needs, its options, and why one does not start."""

import io
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from modelkiln.contract import progress
from modelkiln.contract.errors import InputError, RunnerError, UnsupportedError

CPU, _CUDA, _TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
FATAL = 4  # onnxruntime's other log levels repeat what it raises

# For each input with an open axis: its least, usual and greatest shape.
Shapes = Mapping[str, Sequence[Sequence[int]]]
Options = dict[str, str]


@dataclass(frozen=True)
class Tuning:
    cache: Path | None = None  # a folder that the provider may read and write
    shapes: Shapes = field(default_factory=dict)


def _cuda_options(device: str, _threads: int, _tuning: Tuning) -> Options:
    return {"device_id": device or "0"}


def _tensorrt_options(device: str, threads: int, tuning: Tuning) -> Options:
    """Without trt_fp16_enable the network is strongly typed: each node keeps the graph's type."""
    options = _cuda_options(device, threads, tuning)
    if tuning.cache is not None:
        options |= {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(tuning.cache)}
    for index, bound in enumerate(("min", "opt", "max") if tuning.shapes else ()):
        listed = (f"{name}:{'x'.join(map(str, one[index]))}" for name, one in tuning.shapes.items())
        options[f"trt_profile_{bound}_shapes"] = ",".join(listed)
    return options


def _openvino_options(device: str, threads: int, tuning: Tuning) -> Options:
    """Left alone, it takes every core, and computes in 16 bits wherever the hardware can."""
    device, config = device or "CPU", {"EXECUTION_MODE_HINT": "ACCURACY"}
    if device == "CPU":
        config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": str(threads)}
        # With VNNI, it would also round to 8 bits what it multiplies by quantized weights.
        config["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "0"
    if tuning.cache is not None:
        config["CACHE_DIR"] = str(tuning.cache)
    return {"device_type": device, "load_config": json.dumps({device.partition(".")[0]: config})}


@dataclass(frozen=True)
class Provider:
    name: str
    package: str | None = None  # the build of onnxruntime that has it
    needs: str = "its driver and libraries"
    devices: str = ""  # a pattern for what may follow its name and a colon
    options: Callable[[str, int, Tuning], Options] = lambda _device, _threads, _tuning: {}
    memory: str = "cpu"  # where its tensors can stay between runs, as onnxruntime names it
    cached_on: str | None = None  # a pattern for the devices on which it `compiles`
    bounded: bool = False  # compiles for a range of shapes, and only ai.onnx operators
    dialect: str = "onnxruntime"  # in which it takes the whole of a decoder
    mode: str | None = None  # of a decoder, if the usual one does not suit it
    device: str = ""

    def __str__(self) -> str:
        return f"{self.name}:{self.device}" if self.device else self.name

    @property
    def compiles(self) -> bool:
        """Whether it compiles the graph, and can keep the result in a folder."""
        return self.cached_on is not None and bool(re.fullmatch(self.cached_on, self.device))

    def chain(self, threads: int, tuning: Tuning) -> list[tuple[str, Options]]:
        """InferenceSession's `providers`. Each gets the nodes that those before it leave."""
        chain = {self.name: self.options(self.device, threads, tuning)}
        if self.memory == "cuda":
            _load_nvidia_libraries(self.name)
            chain.setdefault(_CUDA, _cuda_options(self.device, threads, tuning))
        return list((chain | {CPU: {}}).items())


_CUDA_NEEDS = "NVIDIA's driver, and CUDA and cuDNN: `pip install 'onnxruntime-gpu[cuda,cudnn]'`"
# CUDA's GroupQueryAttention takes only 16-bit floats, and an exported one is fp32 in every mode.
_NVIDIA = Provider(
    _CUDA,
    "'onnxruntime-gpu[cuda,cudnn]'",
    _CUDA_NEEDS,
    devices=r"\d+",
    options=_cuda_options,
    memory="cuda",
    dialect="standard",
    mode="q4f16",
)
_KNOWN = (
    _NVIDIA,
    replace(
        _NVIDIA,
        name=_TENSORRT,
        package=f"{_NVIDIA.package} 'tensorrt<11'",
        needs=f"{_CUDA_NEEDS}, and TensorRT 10: `pip install 'tensorrt<11'`",
        options=_tensorrt_options,
        cached_on=".*",
        bounded=True,
        mode="fp16",
    ),
    Provider(
        "OpenVINOExecutionProvider",
        "onnxruntime-openvino",
        "a whole onnxruntime-openvino, and for a GPU, Intel's OpenCL driver",
        devices=r"CPU|GPU(\.\d+)?",
        options=_openvino_options,
        # Its wheel lacks the library that reads back what it wrote for a CPU.
        cached_on="GPU.*",
        dialect="standard",
    ),
    Provider("MIGraphXExecutionProvider", "onnxruntime-migraphx", dialect="standard", mode="fp16"),
    Provider("CANNExecutionProvider", "onnxruntime-cann", dialect="standard", mode="fp16"),
    Provider("WebGpuExecutionProvider", "onnxruntime-webgpu"),
)


def runtime() -> Any:
    try:
        return import_module("onnxruntime")
    except ImportError as error:
        raise UnsupportedError(
            f"Running a graph needs onnxruntime, which cannot be imported ({error}). "
            "Run `pip install onnxruntime`, or one of its GPU builds."
        ) from error


def short_name(provider: str) -> str:
    return provider.lower().replace("executionprovider", "")


def find_provider(name: str | None) -> Provider:
    """The one that `name` stands for, such as "cuda" or "openvino:gpu". None is the CPU."""
    wanted, colon, device = short_name(CPU if name is None else name).partition(":")
    known = next((one for one in _KNOWN if short_name(one.name) == wanted), None)
    available = {short_name(full): str(full) for full in runtime().get_available_providers()}
    if wanted not in available:
        remedy = "Choose one of those, or install a build of onnxruntime that has it."
        if known is not None:
            old = getattr(runtime(), "package_name", None) or "onnxruntime"
            remedy = f"Replace it: `pip uninstall -y {old} && pip install {known.package}`."
        raise UnsupportedError(
            f"This onnxruntime has no {wanted!r} execution provider. "
            f"It has: {', '.join(available)}. {remedy}"
        )
    # pip holds only the usual build to our requirement, as the others have other names.
    if wanted != "cpu" and tuple(map(int, runtime().__version__.split(".")[:2])) < (1, 24):
        raise UnsupportedError(
            f"onnxruntime {runtime().__version__} cannot tell which nodes {wanted} takes. "
            "Upgrade its build to 1.24 or later."
        )
    provider = replace(known or Provider(available[wanted]), device=device.upper())
    if colon and not (provider.devices and re.fullmatch(provider.devices, provider.device)):
        raise InputError(
            f"The provider {wanted} has no device {device!r}. Devices are named as in cuda:1, "
            "tensorrt:1, openvino:gpu and openvino:gpu.1."
        )
    return provider


def check_starts(provider: Provider) -> None:
    """Raise with the cause if it does not. onnxruntime only logs that, and takes the CPU."""
    if provider.name == CPU:
        return
    from onnx.parser import parse_model

    graph = '<ir_version: 8, opset_import: ["": 17]> g (float[4] x) => (float[4] y) {y = Relu(x)}'
    model, chain = parse_model(graph).SerializeToString(), provider.chain(1, Tuning())
    options, cause = runtime().SessionOptions(), "It gives no reason"
    options.intra_op_num_threads, options.log_severity_level = 1, FATAL
    with _native_log() as lines:
        try:
            session = runtime().InferenceSession(model, options, chain, enable_fallback=False)
            if provider.name in session.get_providers():
                return
        except Exception as error:  # onnxruntime's errors share no other base
            cause = str(error)
    cause = next((line for line in lines if "[E:onnxruntime" in line), cause)
    # Less the colours, and the source files and C++ signatures that come before the message.
    cause = re.sub(r"\x1b\[[\d;]*m", "", cause).strip().partition("\n")[0]
    cause = re.sub(r".*(with error: |\[OpenVINO\] |\bFAIL : |\] (?=CUDA failure))", "", cause)
    raise RunnerError(
        f"onnxruntime could not start {provider}: {cause.rstrip('.')}. It needs {provider.needs}."
    )


@cache
def _load_nvidia_libraries(provider: str) -> None:
    """pip puts them where the dynamic loader does not look."""
    with redirect_stdout(io.StringIO()) as said:
        runtime().preload_dlls()
    progress.debug(f"Loading CUDA's libraries: {said.getvalue().strip() or 'done'}")
    if provider == _TENSORRT:
        with suppress(ImportError):  # the system may have them instead
            import_module("tensorrt_libs")


@contextmanager
def _native_log() -> Iterator[list[str]]:
    """Once the block ends, the lines that it wrote to the process's standard error."""
    lines: list[str] = []
    sys.stderr.flush()
    with tempfile.TemporaryFile() as file:
        kept = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(kept, 2)
            os.close(kept)
            file.seek(0)
            lines += file.read().decode(errors="replace").splitlines()
