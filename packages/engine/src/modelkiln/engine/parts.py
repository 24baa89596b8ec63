"""Which of a bundle's graphs an engine is made from, and reading them."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from modelkiln.contract import progress
from modelkiln.contract.bundle import (
    COMPANION_FILES,
    EMBEDDING,
    FIVE_PARTS,
    UNQUANTIZED,
    VISION,
    Bundle,
    mode_named,
    part_and_mode,
)
from modelkiln.contract.errors import InputError, UnsupportedError
from modelkiln.contract.manifest import Manifest, hash_file
from modelkiln.engine.configs import CONFIG, GENAI_CONFIG, genai_graph, model_config
from modelkiln.engine.text.tokenizer import check_text_files

if TYPE_CHECKING:
    from modelkiln.engine.lowering.program import Program


@dataclass(frozen=True)
class Parts:
    bundle: Bundle
    mode: str
    decoder: Path
    embedding: Path | None
    vision: Path | None

    @classmethod
    def choose(cls, folder: Path, mode: str | None, vision_mode: str | None) -> "Parts":
        bundle = _bundle_at(folder)
        refuse_five_parts(bundle)
        (mode, decoder), found = _decoder(bundle, mode), bundle.parts
        if vision_mode is not None and vision_mode not in found.get(VISION, {}):
            has = f" It has: {', '.join(found[VISION])}." if VISION in found else ""
            raise InputError(
                f"vision_mode is {vision_mode!r}, but {bundle.path} has no such {VISION}.{has}"
            )
        if EMBEDDING in found and VISION not in found:
            progress.note(f"{bundle.path} has no {VISION}, so the engine takes only text.")
        embedding = _nearest(bundle, EMBEDDING, mode)
        return cls(bundle, mode, decoder, embedding, _nearest(bundle, VISION, vision_mode or mode))

    @property
    def vision_mode(self) -> str | None:
        return None if self.vision is None else mode_named(part_and_mode(self.vision)[1])

    @property
    def source(self) -> dict[str, object]:
        return source_of(self.decoder, self.bundle.manifest)

    def metadata(self) -> dict[str, str]:
        from modelkiln.contract.onnx_files import load_model

        return dict(load_model(self.decoder, skim=True).metadata_props)

    def companions(self) -> tuple[dict[str, Path], int]:
        """The files that an engine copies, by their names there, and an image's most tokens."""
        from modelkiln.engine.vision import encoder
        from modelkiln.engine.vision.processor import Processor

        folder = self.bundle.path
        tokenizer = check_text_files(folder)
        copied, image = {name: folder / name for name in COMPANION_FILES}, 0
        if self.vision is not None:
            image = Processor(folder, tokenizer).tiling.most_tokens
            copied |= {f"{encoder.FOLDER}/{n}": path for n, path in self.vision_files().items()}
        if not has_config(folder):
            progress.warn(f"{folder} has no {CONFIG}, so the engine may not know its end tokens.")
        if tokenizer is None:
            progress.note(f"{folder} has no tokenizer.json, so the engine takes token ids only.")
        return copied, image

    def check_unchanged(self) -> None:
        if (manifest := self.bundle.manifest) is None:
            return
        graphs = filter(None, (self.decoder, self.embedding, self.vision))
        names = [graph.relative_to(self.bundle.path).as_posix() for graph in graphs]
        for listed in manifest.files:
            if listed in COMPANION_FILES or listed.startswith(tuple(names)):
                manifest.check_content(self.bundle.path, listed)

    def program(self, named: bool = False) -> "Program":
        from modelkiln.contract.onnx_files import load_model
        from modelkiln.engine.lowering import genai
        from modelkiln.engine.lowering.translate import translate

        path = self.embedding
        embedding = None if path is None else (load_model(path).graph, str(path))
        model = load_model(self.decoder)
        if model.producer_name == genai.PRODUCER:
            genai.annotate(model.graph)
        return translate(model.graph, str(self.decoder), embedding, named)

    def vision_files(self) -> dict[str, Path]:
        from modelkiln.contract.onnx_files import load_model
        from modelkiln.engine.vision.encoder import OUTPUT

        assert self.vision is not None
        model = load_model(self.vision, skim=True)
        if OUTPUT not in (outputs := [value.name for value in model.graph.outputs]):
            raise UnsupportedError(
                f"{self.vision} has the outputs {outputs}, but an engine needs {OUTPUT}. "
                "Make the bundle with `modelkiln export`."
            )
        return graph_files(self.vision)


def source_of(graph: Path, bundle: Manifest | None) -> dict[str, object]:
    """What an engine's manifest says it was made from."""
    if bundle is None:
        return {"graph": hash_file(graph)}
    return {"bundle": bundle.digest} | ({"origin": bundle.source} if bundle.source else {})


def graph_files(*graphs: Path | None) -> dict[str, Path]:
    """The graphs and their weights, by their names beside one another."""
    from modelkiln.contract.onnx_files import external_tensors, load_model
    from modelkiln.contract.onnx_tensors import file_of

    files: dict[str, Path] = {}
    for graph in filter(None, graphs):
        # Loading also checks that the weights lie in the graph's folder.
        stored = map(file_of, external_tensors(load_model(graph, skim=True)))
        files |= {file.relative_to(graph.parent).as_posix(): file for file in (graph, *stored)}
    return files


def refuse_five_parts(bundle: Bundle) -> None:
    if not bundle.graphs and FIVE_PARTS[0] in bundle.parts:
        raise UnsupportedError(
            f"{bundle.path} has the five-part layout, which is for apps. For an engine, export the "
            "model without --layout parts."
        )


def refuse_draft(folder: Path) -> None:
    if "draft_vocab_size" in model_config(folder):
        raise InputError(
            f"{folder} is an EAGLE draft. Build it with --eagle-draft, into its base's "
            "engine folder."
        )


def has_config(folder: Path) -> bool:
    return any((_bundle_at(folder).path / name).is_file() for name in (CONFIG, GENAI_CONFIG))


def may_hold_decoder(folder: Path) -> bool:
    """Going by the names of its files."""
    bundle = _bundle_at(folder)
    return bool(bundle.graphs or lone_genai_graph(bundle))


def lone_genai_graph(bundle: Bundle) -> Path | None:
    """The decoder, if the folder is as onnxruntime-genai's builder wrote it."""
    graph = genai_graph(bundle.path)
    alone = graph and set(bundle.graphs.values()) <= {graph} and bundle.manifest is None
    return graph if alone else None


def genai_mode(graph: Path) -> str:
    """That builder gives every graph the same name, so the mode is told from the content."""
    from modelkiln.contract.onnx_files import load_model

    model = load_model(graph, skim=True)
    stored = (value.const_value for value in model.graph.initializers.values())
    types = {tensor.dtype.name for tensor in stored if tensor is not None}
    bits = {n.attributes.get_int("bits", 4) for n in model.graph if n.op_type == "MatMulNBits"}
    halves = "FLOAT16" in types
    if 4 in bits or types & {"INT4", "UINT4"}:
        return "q4f16" if halves else "q4"
    return "q8w" if bits else "fp16" if halves else UNQUANTIZED


def _decoder(bundle: Bundle, mode: str | None) -> tuple[str, Path]:
    files = [path for modes in bundle.parts.values() for path in modes.values()]
    if (graph := lone_genai_graph(bundle)) is not None:
        found = genai_mode(graph)
    elif len(files) == 1 and not bundle.graphs:  # another tool's, by any name
        graph, found = files[0], mode_named(part_and_mode(files[0])[1])
    elif bundle.path.is_file():
        raise InputError(f"{bundle.path} is a file. Name the folder that has it and {CONFIG}.")
    else:
        graph = bundle.graph(mode)
        return next(
            mode_named(name) for name, path in bundle.graphs.items() if path == graph
        ), graph
    if mode is not None and mode_named(mode) != found:
        raise InputError(f"{bundle.path} has no {mode} graph. It has: {found}.")
    return found, graph


def _bundle_at(folder: Path) -> Bundle:
    """A bundle's `onnx` folder stands for the bundle, whose tokenizer lies one level up."""
    parent = folder.absolute().parent
    inner = folder.absolute().name == "onnx" and not (folder / CONFIG).exists()
    return Bundle(parent if inner and (parent / CONFIG).exists() else folder)


def _nearest(bundle: Bundle, part: str, mode: str) -> Path | None:
    """The part in `mode`, or else in the most exact mode that the bundle has."""
    graphs = bundle.parts.get(part)
    if not graphs:
        return None
    order = (mode, UNQUANTIZED, "fp16", "q8w", *graphs)
    used = next(name for name in order if name in graphs)
    if used != mode:
        progress.note(f"{bundle.path} has no {mode} {part}, so the engine takes the {used} one.")
    return graphs[used]
