"""A warm process that forks one child for each `modelkiln` command, and does it some harm.

It reads a JSON request on each line of stdin, and answers on stdout. A child counts its
file-system events, and may send itself a signal just before the Nth.
"""

import ctypes
import gc
import json
import os
import resource
import select
import signal
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from modelkiln.cli.commands import main

EVENTS = {"open", "os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "subprocess.Popen"}
NEW_MOUNTS, NEW_USER, PRIVATE_TREE = 0x20000, 0x10000000, 0x44000
DROP_FROM_BOUND, OVERRIDE_MODES, CAPABILITY_VERSION = 24, 1, 0x20080522

libc = ctypes.CDLL(None, use_errno=True)
pipes = {}  # by the child: its stderr, and what it has to report


def call(function, *arguments):
    if function(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def mount(folder, size):
    """A tmpfs that only this process and its children see. Returns why not, if it cannot be."""
    user, group = os.geteuid(), os.getegid()
    try:
        call(libc.unshare, NEW_MOUNTS | (NEW_USER if user else 0))
        if user:
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
            Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        call(libc.mount, b"none", b"/", None, ctypes.c_ulong(PRIVATE_TREE), None)
        options = f"size={size},huge=never".encode()
        call(libc.mount, b"tmpfs", os.fsencode(folder), b"tmpfs", ctypes.c_ulong(0), options)
    except OSError as error:
        return str(error)
    return None


def obey_modes():
    """Root stays root, as Python may be in its home, but may no longer ignore a file's mode."""
    libc.prctl(DROP_FROM_BOUND, OVERRIDE_MODES, 0, 0, 0)  # for the programs that it starts
    header, sets = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    call(libc.capget, header, sets)
    for index in range(3):
        sets[index] &= ~(1 << OVERRIDE_MODES)
    call(libc.capset, header, sets)


def child(words, folder, at=None, send=None, largest=None, protobuf=None, environment=()):
    """Returns the command's status and its events."""
    events = []

    def hook(event, arguments):
        name = str(arguments[0]) if event in EVENTS and not isinstance(arguments[0], int) else ""
        if name and (name.startswith(folder) or name[0] != "/" or event == "subprocess.Popen"):
            events.append(f"{event} {arguments[1] if event == 'subprocess.Popen' else name}")
            if len(events) - 1 == at:
                signal.pthread_kill(threading.main_thread().ident, send)

    os.chdir(folder)
    os.environ.update(environment, MODELKILN_CACHE=f"{folder}/cache")
    obey_modes()
    tempfile.gettempdir()  # Python's own trial file is no leftover of the command's
    if largest is not None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest, largest))
    if protobuf is not None:
        import_module("modelkiln.contract.onnx_wire").PROTOBUF_LIMIT = protobuf
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = ["modelkiln", *words]
    sys.addaudithook(hook)
    try:
        main()
    except SystemExit as end:
        return end.code or 0, events
    except BaseException:
        traceback.print_exc()
    return 1, events


def start(**job):
    (said, stderr), (reported, report) = os.pipe(), os.pipe()  # a limit on files spares pipes
    known = set(sys.modules)
    gc.freeze()  # or each child would copy every page
    if (pid := os.fork()) == 0:
        try:
            os.dup2(stderr, 2)
            for stream in (0, 1):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            status, events = child(**job)
            sys.stderr.flush()
            with os.fdopen(report, "w") as file:
                json.dump([list(events), [name for name in sys.modules if name not in known]], file)
            os._exit(status)
        finally:
            os._exit(99)
    for end in (stderr, report):
        os.close(end)
    pipes[pid] = {said: b"", reported: b""}
    for end in pipes[pid]:
        os.set_blocking(end, False)
    return pid


def poll(pid):
    """Its status is None while it runs, and "stopped" once when it stops."""
    select.select(list(pipes[pid]), [], [], 0.05)
    found, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED)
    for end in pipes[pid]:
        with suppress(BlockingIOError):
            while data := os.read(end, 1 << 16):
                pipes[pid][end] += data
    said, reported = pipes[pid].values()
    state = {"status": "stopped" if found else None, "said": said.decode(), "events": []}
    if found and not os.WIFSTOPPED(status):
        for end in pipes.pop(pid):
            os.close(end)
        state["status"] = os.waitstatus_to_exitcode(status)
        state["events"], modules = json.loads(reported or "[[], []]")
        for name in modules:  # so that the next child need not
            with suppress(ImportError):
                import_module(name)
    return state


if __name__ == "__main__":
    try:
        for line in sys.stdin:
            name, arguments = json.loads(line)
            function = {"mount": mount, "start": start, "poll": poll}[name]
            print(json.dumps(function(**arguments)), flush=True)
    finally:
        for pid in pipes:
            os.kill(pid, signal.SIGKILL)
