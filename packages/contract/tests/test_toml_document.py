from typing import Annotated, ClassVar

import pytest

from modelkiln.contract.errors import InputError, UnsupportedError
from modelkiln.contract.toml_document import Document, Table, one_of


class Step(Table):
    mode: Annotated[str, one_of(["fp16", "int8"], "a mode")]
    block_size: int = 32


class Recipe(Table):
    unsupported: ClassVar = {"shell": "Run it yourself."}

    step: list[Step]
    target: dict[str, Step]


TEXT = """[[step]]
mode = "fp16"

[[step]]
mode = "int8"
block-size = 64

[target.mode]
mode = 'fp16'
"""


def parse(folder, text):
    (folder / "a.toml").write_text(text)
    return Document.read(folder / "a.toml").parse(Recipe)


def test_values_arrive(tmp_path):
    assert [step.block_size for step in parse(tmp_path, TEXT).step] == [32, 64]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"int8"', '"int9"', r"line 5: step.mode: 'int9' is not a mode. Did you mean 'int8'"),
        ("block-size", "blocksize", r"line 6: step.blocksize .* Did you mean 'block-size'"),
        ("64", '"64"', r"line 6: step.block-size: expected a whole number"),
        ("mode = 'fp16'", "mod = 'fp16'", r"line 9: target.mode.mod .* Did you mean 'mode'"),
        ('mode = "int8"', "", r"line 4: step lacks 'mode'"),
        ("64", "", r"not valid TOML.*line 6"),
    ],
)
def test_a_mistake_gets_its_line(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        parse(tmp_path, TEXT.replace(old, new))


def test_a_refused_key_gets_its_remedy(tmp_path):
    with pytest.raises(UnsupportedError, match=r"line 1: shell is not supported\. Run it yourself"):
        parse(tmp_path, 'shell = "ls"\n' + TEXT)
