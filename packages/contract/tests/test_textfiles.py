"""Text files as editors save them."""

import os

import pytest

from modelkiln.contract import DamagedFileError, InputError, LimitError
from modelkiln.contract.textfiles import (
    MAX_DEPTH,
    MAX_TEXT_BYTES,
    parse_json_lines,
    read_json,
    read_lines,
    read_text,
    write_json,
)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_marks_and_line_ends_make_no_difference(tmp_path, encoding, line_end):
    path = tmp_path / "a"
    path.write_bytes(f'\ufeff{{"é":{line_end}"🦙"}}'.encode(encoding))
    assert read_text(path) == '{"é":\n"🦙"}'
    assert read_json(path) == {"é": "🦙"}


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "not valid JSON.*It is empty"),
        (b'{"a": 1,}', "trailing comma"),
        (b"// mine\n{}", "no comments"),
        (b"```json\n{}\n```", "Markdown fence"),
        (b"{}\n{}", "several objects"),
        ("{\u201ca\u201d: 1}".encode(), r"U\+201C"),
        (b'{\n"a": }', "line 2, column 6"),
        (b"[]", "JSON object, not list"),
        ('{"é": 1}'.encode("latin-1"), "at byte 2, in line 1.*UTF-8"),
        ("{}".encode("utf-16-le"), "NUL bytes"),
        (b"[" * 200_000, "nested too deeply"),
        (b'{"a": ' + b"1" * 5000 + b"}", "too long a number"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named_with_its_file(tmp_path, data, reason):
    (tmp_path / "config.json").write_bytes(data)
    with pytest.raises(DamagedFileError, match=rf"config\.json.*{reason}"):
        read_json(tmp_path / "config.json")


def test_a_value_at_the_limit_of_nesting_can_be_written_again(tmp_path):
    path = tmp_path / "a"
    path.write_text('{"a":' * MAX_DEPTH + "1" + "}" * MAX_DEPTH)
    write_json(tmp_path / "b", read_json(path))
    assert read_json(tmp_path / "b") == read_json(path)


def test_joined_files_of_lines_keep_their_marks(tmp_path):
    text = '{"a": "\u2028"}\n\n\ufeff{"a": 2}\n'
    assert parse_json_lines(text, tmp_path) == {1: {"a": "\u2028"}, 3: {"a": 2}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_line_of_a_pipe_arrives_before_the_pipe_is_closed(encoding):
    reading, writing = os.pipe()
    os.set_blocking(reading, False)  # so that reading too far fails, and does not hang
    with os.fdopen(reading, encoding="ascii") as pipe, os.fdopen(writing, "wb", 0) as other:
        other.write("é\r\n".encode(encoding))
        assert next(read_lines(pipe, "it")) == "é\n"


def test_absent_and_huge_files_are_refused(tmp_path):
    path = tmp_path / "a"
    with pytest.raises(InputError, match="No such file"):
        read_text(path)
    path.touch()
    os.truncate(path, MAX_TEXT_BYTES + 1)
    with pytest.raises(LimitError, match="64 MiB"):
        read_text(path)


def test_writing_leaves_a_hard_link_alone(tmp_path):
    write_json(tmp_path / "earlier", {"a": 1})
    os.link(tmp_path / "earlier", tmp_path / "staged")
    write_json(tmp_path / "staged", {"a": 2})
    assert [read_json(tmp_path / name)["a"] for name in ("earlier", "staged")] == [1, 2]


def test_a_key_with_two_values_is_never_passed_over(tmp_path, caplog):
    (path := tmp_path / "config.json").write_text('{"a": 1, "a": 1, "b": {"c": 1, "c": 2}}')
    assert read_json(path) == {"a": 1, "b": {"c": 2}}
    assert caplog.messages == [f"{path} gives 'c' two different values. The last is used."]
    with pytest.raises(DamagedFileError, match=r"config\.json, line 2 gives 'c' two different"):
        parse_json_lines("{}\n" + path.read_text(), path)
