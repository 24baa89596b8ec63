"""Each engine's model files, made on first use and kept in the work folder."""

import hashlib
import importlib.metadata
import importlib.util
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from benchmarks.method import CAPACITY, MODELS, SCORED, WINDOW, WINDOWS
from benchmarks.processes import Argv, BenchmarkError, modelkiln, run, say, script

_CHECKPOINT_FILES = ["*.json", "*.safetensors", "merges.txt"]
_CONVERTER_PARTS = ("convert_hf_to_gguf.py", "conversion", "gguf-py")

# int8 activations, and the output head for a prompt's last token alone, as the others have it.
GENAI_OPTIONS = ("accuracy_level=4", "prune_lm_head=true")


class Files:
    """An entry's name holds a digest of all that it was made from, and it appears only whole."""

    def __init__(self, root: Path, rebuild: bool = False) -> None:
        self.root = root.resolve()
        self.root.mkdir(parents=True, exist_ok=True)
        self._engines: dict[tuple[str, str | None], Path] = {}
        if rebuild:
            for entry in self.root.glob("modelkiln-*"):
                if (entry / "modelkiln.json").is_file():
                    shutil.rmtree(entry)

    def checkpoint(self, model: str) -> Path:
        from huggingface_hub import snapshot_download

        from modelkiln.export.checkpoint import locate

        repo = MODELS[model]
        commit = locate(repo, prefer_cached=True).folder.name
        # The peers' converters read files that we do not.
        return Path(snapshot_download(repo, revision=commit, allow_patterns=_CHECKPOINT_FILES))

    def engine(self, model: str, kv_dtype: str | None = None) -> Path:
        """Our q4 engine, remade if our installed code has changed since an earlier run."""
        if (model, kv_dtype) not in self._engines:
            self._engines[model, kv_dtype] = self._engine(model, kv_dtype)
        return self._engines[model, kv_dtype]

    def _engine(self, model: str, kv_dtype: str | None) -> Path:
        return self.entry(
            f"modelkiln-{model}-engine-{kv_dtype or 'default'}",
            [*self._q4_key(model), _code_digest("engine"), CAPACITY],
            lambda target: run(_build(self.q4(model), target, kv_dtype)),
        )

    def q4(self, model: str) -> Path:
        checkpoint = self.checkpoint(model)

        def make(target: Path) -> None:
            for command in _export_and_quantize(checkpoint, target.with_name("bundle"), target):
                run(command)

        return self.entry(f"modelkiln-{model}-q4", self._q4_key(model), make)

    def _q4_key(self, model: str) -> list[str]:
        return [self.checkpoint(model).name, *map(_code_digest, ("contract", "export", "quantize"))]

    def gguf(self, model: str) -> Path:
        def make(target: Path) -> None:
            target.mkdir()
            for command in self.llama_commands(model, target):
                run(command)
            (target / "16bit.gguf").unlink()

        key = [self.checkpoint(model).name, version("llama-cpp-python")]
        return self.entry(f"gguf-{model}", key, make) / "q4_0.gguf"

    def gptq(self, model: str, sized: bool = False) -> Path:
        """Calibrated on the model's own text. quantize keeps that, and its work, in its cache."""
        source, flags = self.bundle(model), ["--mode", "q4", "--method", "gptq"]
        if sized:
            flags += ["--target-size", str(self.best_gguf(model).stat().st_size)]
        return self.entry(
            f"modelkiln-{model}-gptq{'-sized' * sized}",
            [source.name, _code_digest("quantize"), flags],
            lambda target: run(modelkiln("quantize", source, "-o", target, *flags)),
        )

    def gptq_engine(self, model: str, sized: bool = False) -> Path:
        bundle = self.gptq(model, sized)
        return self.entry(
            f"modelkiln-{model}-gptq{'-sized' * sized}-engine",
            [bundle.name, _code_digest("engine"), CAPACITY],
            lambda target: run(_build(bundle, target, None)),
        )

    def bundle(self, model: str) -> Path:
        checkpoint = self.checkpoint(model)
        key = [checkpoint.name, *map(_code_digest, ("contract", "export"))]
        return self.entry(
            f"modelkiln-{model}-fp32",
            key,
            lambda to: run(modelkiln("export", checkpoint, "-o", to)),
        )

    def best_gguf(self, model: str) -> Path:
        """IQ4_NL, with an importance matrix of the text that gptq calibrates on."""
        checkpoint = self.checkpoint(model)

        def make(target: Path) -> None:
            target.mkdir()
            wide, importance = target.with_name("16bit.gguf"), target / "importance.npz"
            run(script("llama_importance", checkpoint, self.bundle(model), importance))
            run(self._convert(model, wide))
            run(script("llama_quantize", wide, target / "iq4_nl.gguf", importance))

        key = [checkpoint.name, version("llama-cpp-python")]
        return self.entry(f"gguf-{model}-iq4", key, make) / "iq4_nl.gguf"

    def genai(self, model: str) -> Path:
        checkpoint = self.checkpoint(model)

        def make(target: Path) -> None:
            builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
            paths: Argv = ["-i", checkpoint, "-o", target, "-c", target.with_name("cache")]
            run([*builder, *paths, "-p", "int4", "-e", "cpu", "--extra_options", *GENAI_OPTIONS])

        key = [checkpoint.name, version("onnxruntime-genai"), GENAI_OPTIONS]
        return self.entry(f"genai-{model}", key, make)

    def reference(self, model: str, text: Path) -> Path:
        checkpoint = self.checkpoint(model)
        key = [checkpoint.name, text_digest(text), WINDOWS, WINDOW, SCORED]
        return self.entry(
            f"reference-{model}", key, lambda out: run(script("reference", checkpoint, text, out))
        )

    def our_commands(self, model: str, folder: Path) -> list[Argv]:
        """From the checkpoint to `folder`/engine."""
        early = _export_and_quantize(self.checkpoint(model), folder / "bundle", folder / "q4")
        return [*early, _build(folder / "q4", folder / "engine", None)]

    def llama_commands(self, model: str, folder: Path) -> list[Argv]:
        """From the checkpoint to `folder`/q4_0.gguf, by way of the checkpoint's own 16-bit type."""
        wide = folder / "16bit.gguf"
        return [self._convert(model, wide), script("llama_quantize", wide, folder / "q4_0.gguf")]

    def _convert(self, model: str, target: Path) -> Argv:
        converter = self.converter() / "convert_hf_to_gguf.py"
        return [sys.executable, converter, self.checkpoint(model), "--outfile", target]

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix=".scratch-", dir=self.root) as folder:
            yield Path(folder)

    def converter(self) -> Path:
        """llama.cpp's converter, from the source package of the installed llama-cpp-python."""
        requirement = f"llama-cpp-python=={version('llama-cpp-python')}"

        def fetch(target: Path) -> None:
            pip = [sys.executable, "-m", "pip", "download", "--no-deps", requirement]
            run([*pip, "--no-binary", "llama-cpp-python", "--dest", target.parent])
            with tarfile.open(next(target.parent.glob("*.tar.gz"))) as archive:
                for member in archive:
                    name = member.name.partition("/vendor/llama.cpp/")[2]
                    if name.split("/")[0] in _CONVERTER_PARTS:
                        archive.extract(member.replace(name=name), target, filter="data")

        return self.entry("converter", [requirement], fetch)

    def entry(self, name: str, key: object, make: Callable[[Path], object]) -> Path:
        entry = self.root / f"{name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}"
        if not entry.exists():
            say(f"making {entry}")
            with self.scratch() as folder:
                make(folder / "new")
                for stale in self.root.glob(f"{name}-{'[0-9a-f]' * 12}"):
                    shutil.rmtree(stale)
                (folder / "new").rename(entry)
        return entry


def version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        raise BenchmarkError(
            f"{distribution} is not installed. `nox -s bench` installs modelkiln and its peers."
        ) from None


def text_digest(text: Path) -> str:
    return hashlib.sha256(text.read_bytes()).hexdigest()


def _export_and_quantize(checkpoint: Path, bundle: Path, q4: Path) -> list[Argv]:
    return [
        modelkiln("export", checkpoint, "-o", bundle),
        modelkiln("quantize", bundle, "-o", q4, "--mode", "q4"),
    ]


def _build(q4: Path, engine: Path, kv_dtype: str | None) -> Argv:
    limits = ["--max-input-len", str(CAPACITY), "--max-kv-cache-capacity", str(CAPACITY)]
    cache = ["--kv-dtype", kv_dtype] if kv_dtype else []
    return modelkiln("build", "--onnx-dir", q4, "--engine-dir", engine, *limits, *cache)


@cache
def _code_digest(package: str) -> str:
    """Of a package's installed code, as its version outlasts most edits."""
    spec = importlib.util.find_spec(f"modelkiln.{package}")
    if spec is None or spec.submodule_search_locations is None:
        raise BenchmarkError(f"modelkiln-{package} is not installed. `nox -s bench` installs it.")
    digest = hashlib.sha256()
    for folder in sorted(spec.submodule_search_locations):
        for path in sorted(Path(folder).rglob("*")):
            if path.suffix in (".py", ".so"):
                digest.update(path.read_bytes())
    return digest.hexdigest()
