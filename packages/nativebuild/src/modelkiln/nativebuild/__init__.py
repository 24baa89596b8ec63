"""From one `build.toml` to a CMake project, and to a native library for each CPU tier."""

from modelkiln.nativebuild.api import build, generate

__all__ = ["build", "generate"]
