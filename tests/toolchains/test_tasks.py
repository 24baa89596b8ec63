"""The GPU tasks of tasks.py, on a starter project."""

import subprocess
import sys

from toolchain_example import EXAMPLE

from modelkiln.nativebuild import init
from modelkiln.nativebuild.inventory import built_variants


def test_each_gpu_task_adds_its_own_back_end(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELKILN_CUDA_ARCHITECTURES", "8.6")
    monkeypatch.setenv("MODELKILN_AMDGPU_TARGETS", "gfx1030")
    project, expected = tmp_path / "kernels", []
    init(project, backends=["cuda", "rocm", "xpu"], binding="c")
    for backend in ("cuda", "rocm", "oneapi"):
        words = [sys.executable, "-m", "invoke", f"build.{backend}", "--project", project]
        subprocess.run(words, cwd=EXAMPLE, stdin=subprocess.DEVNULL, check=True)
        expected.append(backend)
        assert [variant.backend for variant in built_variants(project)] == expected
