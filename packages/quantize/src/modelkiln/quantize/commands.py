"""The `quantize` command."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from modelkiln.contract import InputError
from modelkiln.contract.command import Command, make_app
from modelkiln.contract.progress import printable
from modelkiln.quantize.arguments import Parser
from modelkiln.quantize.modes import BLOCK_SIZES, METHODS, MODES
from modelkiln.quantize.options import EVERY_PART
from modelkiln.quantize.settings import Settings


def _group(title: str) -> Any:
    """Makes the options of one section of the help. A flag with `_` may also have `-`."""

    def option(flags: str, text: str, metavar: str | None = None) -> Any:
        both = (form for flag in flags.split() for form in (flag.replace("_", "-"), flag))
        return typer.Option(*dict.fromkeys(both), help=text, metavar=metavar, rich_help_panel=title)

    return option


_files = _group("Files")
_what = _group("What to convert")
_blocks = _group("Blocks (q4, q4f16, q8w, bnb4)")
_integers = _group("8-bit activations (q8, int8, uint8, qdq)")
_half = _group("Float16 (fp16, q4f16)")
_calibrated = _group("Calibration")
_checks = _group("Checking the result")

Words = list[str] | None
File = Path | None


def quantize(
    source: Annotated[
        File, typer.Argument(help="A bundle, another tool's ONNX folder, or an .onnx file.")
    ] = None,
    output: Annotated[
        File, _files("--output -o", "The bundle to write, which may be the source; or X.onnx.")
    ] = None,
    input_folder: Annotated[
        File, _files("--input_folder", "For SOURCE: convert every graph in this folder.")
    ] = None,
    output_folder: Annotated[
        File, _files("--output_folder", "For -o: write loose files, such as model_q4.onnx.")
    ] = None,
    modes: Annotated[
        Words, _what("--mode --modes", f"Any of: {', '.join(MODES)}. Default: q4.", "MODE...")
    ] = None,
    part: Annotated[
        Words,
        _what("--part", "Such as vision_encoder. Repeatable. Default: model, or else all.", "NAME"),
    ] = None,
    op_block_list: Annotated[
        Words,
        _what("--op_block_list", "Operators to leave alone, such as: Conv Resize.", "TYPE..."),
    ] = None,
    overrides: Annotated[
        Words, _what("--override", "Such as 'lm_head=q8w'. Repeatable.", "PATTERN=MODE")
    ] = None,
    head_bits: Annotated[
        int | None,
        _blocks(
            "--head-bits", "For the output head and an embedding tied to it. Default: 8.", "4|8"
        ),
    ] = None,
    block_size: Annotated[
        int | None,
        _blocks("--block_size", "Default: 32, and 64 in bnb4.", "|".join(map(str, BLOCK_SIZES))),
    ] = None,
    is_symmetric: Annotated[
        bool | None,
        _blocks("--is_symmetric/--no_is_symmetric", "False gives each block a zero point."),
    ] = None,
    accuracy_level: Annotated[
        int | None,
        _blocks(
            "--accuracy_level", "4 (q4's) allows int8 activations; 0 keeps them float.", "0..4"
        ),
    ] = None,
    quant_type: Annotated[
        str | None, _blocks("--quant_type", "bnb4: 0 is FP4, and 1, the default, NF4.", "0|1")
    ] = None,
    per_channel: Annotated[
        bool | None,
        _integers("--per_channel/--no_per_channel", "A scale for each output. Default: in qdq."),
    ] = None,
    reduce_range: Annotated[
        bool | None,
        _integers("--reduce_range/--no_reduce_range", "7-bit weights, for x86 without VNNI."),
    ] = None,
    fp16_cache: Annotated[bool, _half("--fp16-cache", "The KV cache becomes float16 too.")] = False,
    inputs: Annotated[
        File, _half("--inputs", "An .npz of real inputs, to measure what would overflow.")
    ] = None,
    method: Annotated[
        str, _calibrated("--method", "How blocks are rounded.", "|".join(METHODS))
    ] = METHODS[0],
    calibration: Annotated[
        File, _calibrated("--calibration", "Text for gptq. Images or an .npz for qdq.")
    ] = None,
    target_size: Annotated[
        str | None,
        _calibrated("--target-size", "Such as 90MB. Chooses each weight's format.", "SIZE"),
    ] = None,
    evaluate: Annotated[
        str | None,
        _checks("--eval", "Compare with the source, on text, images or an .npz.", "[FILE]"),
    ] = None,
    max_kl: Annotated[float | None, _checks("--max-kl", "Fail above this KL divergence.")] = None,
    min_sqnr: Annotated[float | None, _checks("--min-sqnr", "Fail below these decibels.")] = None,
    as_json: Annotated[bool, _checks("--json", "Report as JSON.")] = False,
    so_library: Annotated[
        File, _group("Other")("--so_library", "A tvm-ffi library of operators to run nodes in.")
    ] = None,
    threads: Annotated[int | None, typer.Option(help="Default: one for each usable core.")] = None,
) -> None:
    """Make an ONNX model smaller and faster, with 4 or 8 bits a weight or in float16.

    Example: modelkiln quantize bundle/ -o bundle-q4/ --mode q4
    """
    origin = _either("SOURCE", source, "--input_folder", input_folder)
    if input_folder is not None and input_folder.is_file():
        raise InputError(f"--input_folder {input_folder} is a file. Give it as SOURCE.")
    destination = _either("-o", output, "--output_folder", output_folder)
    chosen = Settings.of_modes(
        modes or ["q4"],
        threads,
        op_block_list=op_block_list,
        overrides=overrides,
        head_bits=head_bits,
        block_size=block_size,
        is_symmetric=is_symmetric,
        accuracy_level=accuracy_level,
        quant_type=quant_type,
        per_channel=per_channel,
        reduce_range=reduce_range,
        fp16_cache=fp16_cache,
        inputs=inputs,
        method=method,
        calibration=calibration,
        target_size=target_size,
        evaluate=evaluate or evaluate is not None,
        max_kl=max_kl,
        min_sqnr=min_sqnr,
        so_library=so_library,
    )
    from modelkiln.quantize.pipeline import run_modes

    parts = part or (EVERY_PART if input_folder else None)
    reports = run_modes(origin, destination, chosen, parts, flat=output_folder is not None)
    if as_json:
        found = [report.as_json() for report in reports]
        print(json.dumps(found if len(found) > 1 else found[0], indent=2))
    else:
        print(printable("\n".join(map(str, reports))))


def _either(name: str, path: File, other_name: str, other: File) -> Path:
    if path is not None and other is not None:
        raise InputError(f"{name} is {path}, and {other_name} is {other}. Give only one of them.")
    if (given := path or other) is None:
        raise InputError(f"quantize needs {name} or {other_name}.")
    return given


quantize.__dict__["parser"] = Parser
COMMANDS: dict[str, Command] = {"quantize": quantize}


def main() -> None:
    make_app("Quantize an ONNX model.", COMMANDS)()
