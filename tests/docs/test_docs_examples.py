"""Every `sh` and `python` block of the manual runs, unless it says why not."""

import shutil
from contextlib import ExitStack

import pytest
from docs_blocks import RUN, blocks, prose
from docs_givens import ROOT, SWAPS
from docs_reader import Reader

INDEX = ROOT / "docs/README.md"
PAGES = {"front": ROOT / "README.md"} | {page.stem: page for page in sorted(ROOT.glob("docs/*.md"))}
PAGES |= {f"example-{page.parent.name}": page for page in sorted(ROOT.glob("examples/*/README.md"))}


def examples(page):
    return [one for one in blocks(page) if (one.language in RUN or one.file) and not one.not_run]


def has_examples(name):
    try:
        return bool(examples(PAGES[name]))
    except AssertionError:  # which its own test is to report
        return True


@pytest.mark.parametrize("name", [name for name in PAGES if has_examples(name)])
def test_page(name, givens, home, request):
    page, readers = PAGES[name], {}
    found = examples(page)
    with ExitStack() as stack:
        for block in found:
            real = block.real or request.config.getoption("--real-models", False)
            folder = home / ("real" if real else "tiny")
            if real not in readers:
                givens[real].furnish(folder, "".join(one.text for one in found))
                reader = Reader(folder) if real else Reader(folder, SWAPS, warm=True)
                readers[real] = stack.enter_context(reader)
            for given in block.given:
                assert f"`{given}" in prose(page) + prose(INDEX), f"{given} is not explained"
                if not (folder / given).exists():
                    givens[real].give(given, folder)
            readers[real].follow(block)
    shutil.rmtree(home)  # gigabytes, with the real models
