"""Unpacking payloads that tarfile wrote, and choosing among them."""

import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile

import pytest

from modelkiln.contract import DamagedFileError, InputError, RunnerError, UnsupportedError
from modelkiln.contract.devices import Device, mismatch
from modelkiln.contract.loading import load_payload
from modelkiln.contract.manifest import Manifest
from modelkiln.contract.payloads import read_payloads
from modelkiln.contract.variants import Variant


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELKILN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def member(name, content=b"", kind=tarfile.REGTYPE, link=""):
    header = tarfile.TarInfo(name)
    header.size, header.type, header.linkname = len(content), kind, link
    return header, io.BytesIO(content)


def write_payloads(folder, members, **fields):
    folder.mkdir()
    with tarfile.open(folder / "demo-cpu.tar.gz", "w:gz") as archive:
        for header, content in [member("cpu/lib.so", b"x" * 100), *members]:
            archive.addfile(header, content)
    digest = hashlib.sha256((folder / "demo-cpu.tar.gz").read_bytes()).hexdigest()
    variant = {
        "format_version": 1,
        "name": "cpu",
        "library": "lib.so",
        "machine": os.uname().machine,
    }
    entry = {"variant": variant | {"requires": [], "priority": 0} | fields, "folder": "cpu"}
    entry["archives"] = [{"name": "demo-cpu.tar.gz", "sha256": digest}]
    Manifest.write(folder, "payloads", source={}, options={"payloads": [entry]})
    return folder


def test_a_payload_unpacks_once_and_again_when_damaged(tmp_path):
    links = [member("cpu/lib.so.1", kind=tarfile.SYMTYPE, link="lib.so")]
    (payload,) = read_payloads(write_payloads(tmp_path / "dist", links))
    payload.unpack()
    library = payload.variant.library
    assert library.with_name("lib.so.1").readlink().name == "lib.so"
    first = library.stat().st_ino, library.stat().st_ctime_ns
    payload.unpack()
    assert (library.stat().st_ino, library.stat().st_ctime_ns) == first
    library.write_bytes(b"y" * 100)
    payload.unpack()
    assert library.read_bytes() == b"x" * 100


def test_parallel_starts_unpack_it_once(tmp_path):
    folder = write_payloads(tmp_path / "dist", [member("cpu/big", os.urandom(8 << 20))])
    script = (
        "import sys, pathlib; from modelkiln.contract import payloads, progress\n"
        "(payload,) = payloads.read_payloads(pathlib.Path(sys.argv[1]))\n"
        "print(flush=True); sys.stdin.read()\n"
        "with progress.shown(): payload.unpack()\n"
        "print(payload.variant.library.with_name('big').stat().st_size)"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    starts = [subprocess.Popen([sys.executable, "-c", script, folder], **pipes) for _ in range(6)]
    for start in starts:
        start.stdout.readline()
    for start in starts:
        start.stdin.close()
        start.stdin = None
    results = [start.communicate() for start in starts]
    assert [int(size) for size, _ in results] == [8 << 20] * 6
    assert sum(b"Unpacking" in said for _, said in results) == 1


@pytest.mark.parametrize(
    "members",
    [
        lambda outside: [member("../../../../outside/x", b"x")],
        lambda outside: [member(f"{outside}/x", b"x")],
        lambda outside: [member("d", kind=tarfile.SYMTYPE, link=str(outside)), member("d/x", b"x")],
        lambda outside: [member("d", kind=tarfile.SYMTYPE, link=".."), member("d/x", b"x")],
        lambda outside: [member("h", kind=tarfile.LNKTYPE, link="cpu/lib.so")],
        lambda outside: [member("pipe", kind=tarfile.FIFOTYPE)],
        lambda outside: [member("cpu/lib.so", b"again")],
        lambda outside: [member("cpu/lib.so/x", b"x")],
    ],
    ids=["up", "absolute", "link out", "link up", "hard link", "pipe", "twice", "under a file"],
)
def test_a_member_that_would_not_stay_a_file_of_the_folder(tmp_path, cache, members):
    (outside := tmp_path / "outside").mkdir()
    (payload,) = read_payloads(write_payloads(tmp_path / "dist", members(outside)))
    with pytest.raises(DamagedFileError, match=r"demo-cpu\.tar\.gz"):
        payload.unpack()
    assert not any(outside.iterdir())
    assert not list(cache.glob("unpacked/*"))


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda path: os.truncate(path, 50), "does not match its checksum"),
        (os.unlink, "is missing"),
    ],
)
def test_a_damaged_archive_is_named(tmp_path, damage, reason):
    folder = write_payloads(tmp_path / "dist", [])
    damage(folder / "demo-cpu.tar.gz")
    with pytest.raises(RunnerError, match=rf"demo-cpu\.tar\.gz {reason}"):
        load_payload(folder)


def test_another_machines_payload_is_not_unpacked(tmp_path, cache):
    with pytest.raises(RunnerError, match="cpu is built for riscv64"):
        load_payload(write_payloads(tmp_path / "dist", [], machine="riscv64"))
    assert not cache.exists()


def test_a_wrong_folder_name_or_version(tmp_path):
    with pytest.raises(InputError, match="no such folder"):
        load_payload(tmp_path / "dist")
    folder = write_payloads(tmp_path / "dist", [])
    with pytest.raises(RunnerError, match=r"no payload 'cuda'\. It has: cpu\."):
        load_payload(folder, "cuda")
    manifest = json.loads((folder / "modelkiln.json").read_text())
    (folder / "modelkiln.json").write_text(json.dumps(manifest | {"format_version": 2}))
    with pytest.raises(UnsupportedError, match="Upgrade"):
        load_payload(folder)
    manifest["options"]["payloads"][0]["folder"] = "../cpu"
    (folder / "modelkiln.json").write_text(json.dumps(manifest))
    with pytest.raises(DamagedFileError, match="damaged entry"):
        load_payload(folder)


@pytest.mark.parametrize(
    ("backend", "code", "device", "runs"),
    [
        ("cuda", "8.0", "8.6", True),
        ("cuda", "8.6", "8.0", False),
        ("cuda", "8.0", "9.0", False),
        ("cuda", "8.0+PTX", "12.0", True),
        ("cuda", "10.0+PTX", "9.0", False),
        ("cuda", "9.0a", "9.0", True),
        ("cuda", "10.0a", "10.3", False),
        ("rocm", "gfx90a", "gfx90a:sramecc+:xnack-", True),
        ("rocm", "gfx90a:xnack-", "gfx90a:sramecc+:xnack-", True),
        ("rocm", "gfx90a:xnack+", "gfx90a:sramecc+:xnack-", False),
        ("rocm", "gfx1030", "gfx1100", False),
        ("oneapi", "spir64", "gpu", True),
        ("oneapi", "spir64", "cpu", False),
    ],
)
def test_which_devices_a_variant_has_code_for(tmp_path, backend, code, device, runs):
    variant = Variant("v", tmp_path, frozenset(), 0, backend, architectures=(code,))
    reason = mismatch(variant, [Device(device, "Some card")], named=False)
    assert reason is None if runs else f"Some card ({device})" in reason


@pytest.mark.parametrize(("name", "runs"), [("rocm_v5_7", False), ("rocm_v6_4", True)])
def test_an_old_rocm_needs_code_for_every_visible_device(tmp_path, name, runs):
    variant = Variant(name, tmp_path, frozenset(), 0, "rocm", architectures=("gfx1100",))
    devices = [Device("gfx1100", "A card"), Device("gfx1036", "Integrated")]
    reason = mismatch(variant, devices, named=False)
    assert reason is None if runs else "HIP_VISIBLE_DEVICES" in reason
    assert mismatch(variant, devices[:1], named=False) is None
