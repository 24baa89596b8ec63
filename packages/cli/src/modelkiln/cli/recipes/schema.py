"""The tables of a recipe. A stage's keys are named after its command's flags."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from modelkiln.cli.recipes.targets import STAGES
from modelkiln.contract.bundle import PARTS, UNQUANTIZED
from modelkiln.contract.sizes import parse_size
from modelkiln.contract.toml_document import Table, one_of, suggestion
from modelkiln.export.options import DIALECTS, LAYOUTS
from modelkiln.export.passes.sizes import CHUNK_SIZE, FEWEST_BUFFERS, MAX_BINDING_SIZE, MAX_BUFFERS
from modelkiln.quantize.modes import METHODS, MODES
from modelkiln.quantize.options import read_options


def _operator(name: str) -> str:
    from modelkiln.quantize.operators import check_operators

    check_operators([name])
    return name


def _override(text: str) -> str:
    read_options({"overrides": text})
    return text


def _slimming_step(name: str) -> str:
    from modelkiln.export.passes.slimming import step_names

    if name not in (steps := step_names()):
        raise ValueError(f"{name!r} is not a step of onnxslim. {suggestion(name, steps)}")
    return name


def _not_blank(text: str) -> str:
    if not text.strip() or "\0" in text:
        raise ValueError(f"{text!r} names nothing.")
    return text


def _size(value: object) -> int:
    return parse_size(str(value), "this")


def _data(value: object) -> bool | str:
    if not isinstance(value, bool | str):
        raise ValueError(f"{value!r} should be true, false or the name of a file.")
    return value if isinstance(value, bool) else _not_blank(value)


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


_Name = Annotated[str, AfterValidator(_not_blank)]
_Size = Annotated[int, BeforeValidator(_size)]
_Mode = Annotated[str, one_of((*MODES, UNQUANTIZED), "a mode")]
_Shape = Annotated[list[Annotated[int, Field(ge=0)]], BeforeValidator(_as_list)]
_Overrides = Annotated[list[Annotated[str, AfterValidator(_override)]], BeforeValidator(_as_list)]


class Export(Table):
    revision: _Name | None = None
    dialect: Annotated[str, one_of(DIALECTS, "a dialect")] = DIALECTS[0]
    layout: Annotated[str, one_of(LAYOUTS, "a layout")] = LAYOUTS[0]
    trace: bool = False
    max_length: int | None = None
    image_size: list[int] | None = None
    image_position: int | None = None
    input_size: list[int] | None = None


class Slim(Table):
    skip: list[Annotated[str, AfterValidator(_slimming_step)]] = Field(default=[])
    compare: bool = True
    tolerance: Annotated[float, Field(ge=0)] | None = None
    inputs: _Name | None = None
    shape: dict[str, _Shape] = Field(default={})


class Quantize(Table):
    modes: list[_Mode] = Field(default=["q4"], min_length=1)
    op_block_list: list[Annotated[str, AfterValidator(_operator)]] = Field(default=[])
    method: Annotated[str, one_of(METHODS, "a method")] = METHODS[0]
    head_bits: int | None = None
    fp16_cache: bool = False
    inputs: _Name | None = None
    overrides: _Overrides = Field(default=[], alias="override")
    block_size: int | None = None
    is_symmetric: bool | None = None
    accuracy_level: int | None = None
    quant_type: int | None = None
    per_channel: bool | None = None
    reduce_range: bool | None = None
    calibration: _Name | None = None
    target_size: _Size | None = None
    evaluate: Annotated[bool | str, PlainValidator(_data)] = Field(default=False, alias="eval")
    max_kl: float | None = None
    min_sqnr: float | None = None
    so_library: _Name | None = None


class SizeLimit(Table):
    max_size: _Size | None = None


class FixGpuBuffers(Table):
    max_buffers: int = Field(default=MAX_BUFFERS, ge=FEWEST_BUFFERS)
    max_binding_size: _Size = MAX_BINDING_SIZE


class Merge(Table):
    chunk_size: _Size = CHUNK_SIZE
    external: bool = False


class Part(Table):
    """What happens to a graph once it is exported."""

    skip: list[Annotated[str, one_of(STAGES, "a stage")]] = Field(default=[])
    slim: Slim = Slim()
    quantize: Quantize = Quantize()
    size_limit: SizeLimit = SizeLimit()
    fix_gpu_buffers: FixGpuBuffers = FixGpuBuffers()
    merge: Merge = Merge()

    def over(self, base: "Part") -> "Part":
        """These settings, and `base`'s for each key that they leave out."""
        tables = {
            name: getattr(base, name).model_copy(update=_given(table))
            for name in Part.model_fields
            if isinstance(table := getattr(self, name), Table)
        }
        return Part().model_copy(update={"skip": base.skip} | _given(self) | tables)


class Recipe(Part):
    model: _Name
    output: _Name | None = None
    export: Export = Export()
    parts: dict[Annotated[str, one_of(PARTS, "a part")], Part] = Field(default={})


def _given(table: Table) -> dict[str, object]:
    return {name: getattr(table, name) for name in table.model_fields_set}
