import tomllib
from typing import Annotated, ClassVar

import pytest

from modelkiln.contract.errors import DamagedFileError, InputError, LimitError, UnsupportedError
from modelkiln.contract.toml_document import MAX_TOML_BYTES, Document, Table, one_of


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
        ('"int8"', "\u201cint8\u201d", r"line 5, column 8\)\. It has U\+201C there"),
    ],
)
def test_a_mistake_gets_its_line(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        parse(tmp_path, TEXT.replace(old, new))


def test_a_line_is_found_in_a_few_parses_past_strings_and_comments(tmp_path, monkeypatch):
    lines = ['a = """[', r'\""""', "b = '''", "{''' # [", r'c = ["\"[", ' + "'[\\',", "]"]
    lines += ["d = [", *["1,"] * 1000, "]", *(f"k{n} = 1" for n in range(1000))]
    document, parses, loads = Document(tmp_path, "\n".join(lines)), [], tomllib.loads
    monkeypatch.setattr(tomllib, "loads", lambda text: parses.append(1) or loads(text))
    for key, line in {"a": 1, "b": 3, "c": 5, "d": 7, "k999": len(lines)}.items():
        assert document.place((key,)).endswith(f"line {line}: {key}")
    assert len(parses) < 5 * 15


@pytest.mark.parametrize("form", ["{} = 1", "[{}]", "[[{}]]", "a = {{b = 1, {} = 1}}"])
def test_a_key_of_too_many_parts_never_reaches_the_parser(tmp_path, monkeypatch, form):
    monkeypatch.delattr(tomllib, "loads")
    with pytest.raises(DamagedFileError, match="nested too deeply: the limit is 128"):
        parse(tmp_path, "z = 1\n" + form.format("a . 'b'.\"c\"." * 50 + "d"))


def test_a_huge_file_is_refused(tmp_path):
    with pytest.raises(LimitError, match="over 4 MiB"):
        parse(tmp_path, "#" * (MAX_TOML_BYTES + 1))


def test_a_refused_key_gets_its_remedy(tmp_path):
    with pytest.raises(UnsupportedError, match=r"line 1: shell is not supported\. Run it yourself"):
        parse(tmp_path, 'shell = "ls"\n' + TEXT)
