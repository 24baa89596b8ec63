"""Runs a plain modelkiln command in a fork of a process that has imported the large libraries.

On a tiny model, importing them is most of a command's time.
"""

import multiprocessing
import os
import re
import shlex
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["onnx_ir", "onnxruntime", "pydantic", "typer", "transformers.modeling_utils", __name__]
)


@cache
def _scripts():
    found = entry_points(group="console_scripts")
    return {script.name: script for script in found if script.module.startswith("modelkiln.")}


def plain_words(command):
    """Those of a command of ours in which a shell has only quotes and comments to deal with."""
    bare = re.sub(r"""'[^']*'|"[^"$`\\]*"|\s#.*|\s\\\n""", " ", command)
    if re.fullmatch(r"[\w ./=,:+-]+", bare) and bare.split()[0] in _scripts():
        return shlex.split(command.replace("\\\n", ""), comments=True)
    return None


def run(words, folder):
    """Its status, its output and its CPU seconds."""
    with ProcessPoolExecutor(1, _CONTEXT) as pool:
        job = pool.submit(_run, _scripts()[words[0]].value, words, folder, dict(os.environ))
        status, said, errors, seconds = job.result()
    sys.stderr.write(errors)
    return status, said, seconds


def _run(function, words, folder, environment):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv, status = words, 0
    with tempfile.TemporaryFile() as said, tempfile.TemporaryFile() as errors:
        os.dup2(said.fileno(), 1)
        os.dup2(errors.fileno(), 2)
        try:
            resolve_name(function)()
        except SystemExit as end:
            status = end.code or 0
        texts = []
        for stream, file in ((sys.stdout, said), (sys.stderr, errors)):
            stream.flush()
            file.seek(0)
            texts.append(file.read().decode(errors="replace"))
    return status, *texts, sum(os.times()[:4])
