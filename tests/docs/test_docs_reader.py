"""An example that is wrong, or is left out with no reason, fails its page."""

import pytest
from docs_blocks import blocks
from docs_reader import Reader


def follow(folder, text):
    (folder / "page.md").write_text(text)
    with Reader(folder, warm=True) as reader:
        for block in blocks(folder / "page.md"):
            reader.follow(block)


def test_blocks_share_their_folder_and_python_its_names(tmp_path):
    page = (
        "<!-- file: in/a.json -->\n```json\n1\n```\n"
        "<!-- not run: `exit 3` is for the example -->\n<!-- status 1: `false` -->\n"
        "```sh\ncat in/a.json \\\n  - > b <<END\n2\nEND\nexit 3\nfalse\n```\n"
        "```python\nnumbers = open('b').read().split()\n```\n"
        "<!-- says: 1+2 -->\n```python\nprint('+'.join(numbers))\n```\n"
    )
    follow(tmp_path, page)
    assert (tmp_path / "b").read_text() == "1\n2\n"


@pytest.mark.parametrize(
    ("page", "fault"),
    [
        ("```sh\nfalse\ntrue\n```", "status 1"),
        ("```sh\nfalse | true\n```", "status 1"),
        ("```sh\necho 'open\n```", "cannot parse"),
        ("```sh\necho modelkiln serve smol > /dev/null\n```", "before it served"),
        ("```sh\nmodelkiln inspect 'no engine'\n```", "status 2"),
        ("```sh\nmodelkiln --version | false\n```", "status 1"),
        ("```python\nassert 0, 'wrong'\n```", "wrong"),
        ("```sh\necho pip install kiln\n```", "needs a `not run`"),
        ("```bash\nfalse\n```", "run or only shown"),
        ("<!-- says: Paris -->\n```sh\necho Rome\n```", "does not say"),
        ("<!-- status 2: `true` -->\n```sh\ntrue\n```", "status 0"),
        ("<!-- not run: -->\n```sh\nfalse\n```", "no reason"),
        ("<!-- not run: `false` -->\n```sh\nfalse\n```", "no reason"),
        ("<!-- not run: `gone` needs a GPU -->\n```sh\ntrue\n```", "no command has"),
    ],
)
def test_a_fault_is_found(home, page, fault):
    with pytest.raises(AssertionError, match=fault):
        follow(home, page + "\n")
