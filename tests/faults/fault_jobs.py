"""Commands that each write one of two versions of an output, and a client of fault_server."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

TIMEOUT = 300  # turns a hang into a failure
PROJECT = """
[general]
name = "tiny"
version = 1
license = "Apache-2.0"
backends = ["cpu"]

[kernel.value]
backend = "cpu"
depends = []
src = ["value.cpp"]
"""
SOURCE = 'extern "C" __attribute__((visibility("default"))) int value() {{ return {}; }}\n'


class Server:
    def __init__(self):
        ours = ("MODELKILN_", "CMAKE_")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(ours)}
        environment |= {"MODELKILN_COMPILER_CACHE": "none", "OPENBLAS_NUM_THREADS": "1"}
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("fault_server.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            text=True,
        )

    def ask(self, name, **arguments):
        print(json.dumps([name, arguments], default=str), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def wait(self, pid, until=None):
        """Until the child ends or stops, or has said `until`."""
        deadline = time.monotonic() + TIMEOUT
        while time.monotonic() < deadline:
            state = SimpleNamespace(**self.ask("poll", pid=pid))
            if state.status is not None or (until and until in state.said):
                return state
            time.sleep(0.005)
        raise TimeoutError(state.said)

    def view(self, folder):
        """`folder` as the server sees it, with its own mounts."""
        return Path(f"/proc/{self.process.pid}/root{folder}")


class Job:
    """It works in `folder`, which is `self.files` to the tests."""

    output = "out"
    options = ()
    kills = 20
    working = r"^open .*staging.*/\w+/"

    def __init__(self, server, folder, inputs, files=None):
        self.server, self.folder, self.inputs, self.files = server, folder, inputs, files or folder
        self.prepare()
        self.versions = []
        for version in (0, 1):
            self.events = self.run(version).events  # those of replacing one with the other
            self.versions.append(self.content())
        self.version, self.tidy = 1, self.names()
        assert self.versions[0] != self.versions[1]

    def prepare(self):
        pass

    def start(self, version, **harm):
        options = dict(self.options) | harm | {"words": self.words(version)}
        return self.server.ask("start", folder=self.folder, **options)

    def run(self, version):
        done = self.server.wait(self.start(version))
        assert done.status == 0, done.said
        return done

    def harmed(self, **harm):
        """An attempt to write the version that is not there."""
        return self.server.wait(self.start(1 - self.version, **harm))

    def recover(self):
        """The same command again, which must leave what an unharmed one does."""
        self.version = 1 - self.version
        self.run(self.version)
        self.check_finished()

    def check_finished(self):
        assert self.content() == self.versions[self.version]
        assert self.names() == self.tidy, set(self.names()) ^ set(self.tidy)

    def check_whole(self):
        assert self.content() in self.versions

    def content(self):
        return digests(self.files / self.output)

    def names(self):
        return sorted(str(path.relative_to(self.files)) for path in self.files.rglob("*"))

    def halfway(self):
        """The first event after which the run has files in its staging folder, or its tree."""
        opened = (at for at, event in enumerate(self.events) if re.search(self.working, event))
        return next(opened) + 1

    def points(self, count):
        """Up to half lie on either side of the last renames, and the rest are spread evenly."""
        last = len(self.events) - 1
        assert last >= count
        renames = [at for at in range(last) if self.events[at].startswith("os.rename")]
        near = sorted({*renames, *(at + 1 for at in renames)})[-(count // 2) :]
        others = [at for at in range(last + 1) if at not in near]
        steps = count - len(near) - 1
        return sorted(
            near + [others[step * (len(others) - 1) // steps] for step in range(steps + 1)]
        )


def digests(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    names = {str(path.relative_to(folder)): path for path in files}
    return {name: hashlib.sha1(path.read_bytes()).hexdigest() for name, path in names.items()}


class Export(Job):
    def words(self, version):
        dialect = ("onnxruntime", "standard")[version]
        return ["export", self.inputs.model, "-o", "out", "--dialect", dialect]


class Quantize(Job):
    def words(self, version):
        settings = ["--mode", "q4", "--head-bits", "48"[version], "--threads", "1"]
        return ["quantize", self.inputs.bundle, "-o", self.target, *settings]

    target = "out"


class Loose(Quantize):
    """A graph that is too large for one file, so that two must change together."""

    target = "out/model.onnx"
    options = (("protobuf", 20_000),)
    kills = 10  # all but its end is Quantize's

    def content(self):
        import onnx

        graph, state = self.files / self.target, hashlib.sha1()
        for weight in onnx.load(graph, load_external_data=False).graph.initializer:
            if place := {entry.key: entry.value for entry in weight.external_data}:
                data = graph.with_name(place["location"]).read_bytes()
                state.update(data[int(place.get("offset", 0)) :][: int(place["length"])])
        return state.hexdigest()


class Build(Job):
    def words(self, version):
        limit = ["--max-input-len", ("32", "64")[version]]
        return ["build", "--onnx-dir", self.inputs.bundle, "--engine-dir", "out", *limit]


class Run(Job):
    output = "cache/engines"

    def prepare(self):
        shutil.copytree(self.inputs.model, self.files / "model")

    def words(self, version):
        config = json.loads((self.inputs.model / "config.json").read_text())
        write(self.files / "model/config.json", json.dumps(config | {"rms_norm_eps": 1 + version}))
        return ["run", "model", "w1", "--raw", "--max-tokens", "1", "--threads", "1"]

    def engines(self):
        """Their names and manifests hold the times of the model's files."""
        entries = sorted((self.files / self.output).glob("model-*"))
        return [digests(entry) | {"modelkiln.json": ""} for entry in entries]

    def content(self):
        return self.engines()[0] if len(self.engines()) == 1 else self.engines()

    def check_whole(self):
        assert self.engines() and all(engine in self.versions for engine in self.engines())

    def names(self):
        return sorted(re.sub(r"-[0-9a-f]{16}", "", name) for name in super().names())


class Native(Job):
    output = "project/build"
    working = "--install"

    def prepare(self):
        (self.files / "project").mkdir()
        (self.files / "project/build.toml").write_text(PROJECT)
        (self.files / "tmp").mkdir()
        self.options = {"environment": {"TMPDIR": f"{self.folder}/tmp"}}

    def words(self, version):
        write(self.files / "project/value.cpp", SOURCE.format(version))
        return ["native", "build", "project", "--variant", "cpu", "--jobs", "1"]

    def content(self):
        return digests(self.files / self.output / "variants")

    def names(self):
        return [name for name in super().names() if "/trees/cpu/" not in name]  # CMake's own


class Pack(Job):
    def words(self, version):
        return ["native", "pack", self.inputs.projects()[version], "-o", "out", "--jobs", "1"]

    def content(self):
        return digests(self.files / f"out/linux-{os.uname().machine}")


def write(path, text):
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


JOBS = {job.__name__.lower(): job for job in (Export, Quantize, Loose, Build, Run, Native, Pack)}
