"""From one `build.toml` to a CMake project, and to libraries for CPUs, CUDA, ROCm and oneAPI."""

from modelkiln.nativebuild.api import build, generate, init
from modelkiln.nativebuild.packing.api import pack

__all__ = ["build", "generate", "init", "pack"]
