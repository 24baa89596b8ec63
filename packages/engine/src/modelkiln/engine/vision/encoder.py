"""An engine's vision encoder, which runs in onnxruntime."""

from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelkiln.contract import progress
from modelkiln.contract.errors import RunnerError
from modelkiln.contract.manifest import Manifest, hash_chunks
from modelkiln.contract.textfiles import utf8_path
from modelkiln.engine.errors import engine_closed
from modelkiln.engine.extras import require
from modelkiln.engine.forking import fork_safe_lock, own_sessions
from modelkiln.engine.sequence import ImageRows
from modelkiln.engine.vision.processor import Picture, Prepared
from modelkiln.engine.vision.tiling import Feeds, Tiling

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt

    Features = npt.NDArray[np.float32]

FOLDER = "vision"
OUTPUT = "image_features"
_ALIASES = {"image_grid_thw": "grid_thw"}
_FATAL = 4  # onnxruntime's other log levels repeat what it raises


def graph_in(manifest: Manifest) -> str | None:
    """The name of an engine's vision graph, if it has one."""
    names = (name for name in manifest.files if name.startswith(f"{FOLDER}/"))
    return next((name for name in names if name.endswith(".onnx")), None)


def with_aliases(feeds: Feeds) -> Feeds:
    """Also under the names that other exporters give them."""
    return feeds | {alias: feeds[name] for alias, name in _ALIASES.items() if name in feeds}


class Encoder:
    """Opens its session at the first image, and keeps the features of the latest images."""

    def __init__(
        self, folder: Path, manifest: Manifest, tiling: Tiling, threads: int, kept: tuple[int, int]
    ) -> None:
        """`kept` is the shape of all the features that may be kept: lines, and their width."""
        self._folder, self._manifest = folder.absolute(), manifest
        self._graph = self._folder / str(graph_in(manifest))
        self._tiling, self._threads = tiling, threads
        self._lines, self._width = kept
        self._lock = fork_safe_lock()
        self._cache: OrderedDict[str, Features] = OrderedDict()
        self._opened: Any = None
        self._closed = False

    def rows(self, prompt: Prepared) -> ImageRows:
        embeddings: dict[int, memoryview] = {}
        for number, picture in enumerate(prompt.pictures, 1):
            which = "the image" if len(prompt.pictures) == 1 else f"image {number}"
            lines = (line.data.cast("B") for line in self._features(picture, which))
            embeddings.update(zip(picture.places, lines, strict=True))
        return ImageRows(embeddings, prompt.positions())

    def close(self) -> None:
        with self._lock:
            self._opened, self._closed = None, True
            self._cache.clear()

    def _features(self, picture: Picture, which: str) -> "Features":
        image = picture.image
        key = f"{image.size} {hash_chunks([image.tobytes()])}"
        with self._lock:
            if key not in self._cache:
                self._cache[key] = self._encode(picture, which)
            self._cache.move_to_end(key)
            features = self._cache[key]
            while sum(map(len, self._cache.values())) > self._lines:
                self._cache.popitem(last=False)
            return features

    def _encode(self, picture: Picture, which: str) -> "Features":
        import numpy as np

        session, layout, outputs = self._session(), picture.layout, []
        if layout.features < layout.full:
            progress.note(
                f"Scaling {which} down, for speed. "
                f"--max-image-tokens {layout.full} keeps all the detail that the model takes."
            )
        title = f"Encoding {which} as {layout.features:,} tokens"
        with progress.stage(title, layout.passes if layout.passes > 1 else None) as advance:
            for number, feeds in enumerate(self._tiling.feeds(picture.image), 1):
                output = self._run(session, feeds, last=number == layout.passes)
                outputs.append(output.reshape(-1, output.shape[-1]).astype(np.float32))
                advance(1)
        features: Features = np.concatenate(outputs)
        if features.shape != (layout.features, self._width):
            raise RunnerError(
                f"{self._graph} gave features of shape {list(features.shape)}, where the prompt "
                f"needs {[layout.features, self._width]}. Export the model again."
            )
        if not np.isfinite(features).all():
            raise RunnerError(
                f"The activations of {self._graph} overflow. Check the checkpoint, or build the "
                "engine with another --vision-mode."
            )
        return features

    def _run(self, session: Any, feeds: Feeds, last: bool) -> Any:
        import onnxruntime

        options = onnxruntime.RunOptions()
        options.log_severity_level = _FATAL
        if last:  # the activations' memory goes back to the system
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        taken = {port.name for port in session.get_inputs()}
        inputs = {name: array for name, array in with_aliases(feeds).items() if name in taken}
        # A pass may take minutes, and Ctrl-C reaches only a thread that waits in Python.
        with ThreadPoolExecutor(1) as pool:
            try:
                running = pool.submit(session.run, [OUTPUT], inputs, options)
                return running.result()[0]
            except Exception as error:  # onnxruntime's errors share no other base
                raise RunnerError(
                    f"onnxruntime failed on {self._graph}: {str(error).strip()} If memory ran "
                    "out, lower --max-image-tokens."
                ) from error
            finally:
                options.terminate = True

    def _session(self) -> Any:
        if self._closed:
            raise engine_closed()
        if self._opened not in own_sessions:
            self._opened = self._open()
            own_sessions.add(self._opened)
        return self._opened

    def _open(self) -> Any:
        require("onnxruntime")
        import onnxruntime

        # The folder may have been built again since the decoder was read from it.
        for name in self._manifest.files:
            if name.startswith(f"{FOLDER}/"):
                self._manifest.check_content(self._folder, name)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._threads, _FATAL
        options.enable_mem_pattern = False  # it would plan a second block for each image size
        # An idle thread must leave its core to the runner's.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        graph = utf8_path(self._graph)
        try:
            return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no other base
            raise RunnerError(
                f"onnxruntime {onnxruntime.__version__} cannot load {self._graph}: "
                f"{str(error).strip()} Upgrade it, or build the engine with another --vision-mode."
            ) from error
