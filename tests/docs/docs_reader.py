"""Types a page's examples into one folder, in their order."""

import io
import os
import re
import resource
import signal
import subprocess
from contextlib import ExitStack, chdir, contextmanager, redirect_stdout, suppress

# These are left running, once they have printed a line, until the page ends.
SERVERS = re.compile(r"modelkiln(-engine)? serve |examples/chat/serve\.py")
TIMEOUT = 3600  # turns a hang into a failure


class Reader(ExitStack):
    """Each command has a shell of its own. The Python blocks share their names."""

    def __init__(self, folder, swaps=()):
        super().__init__()
        self.folder, self.swaps, self.names = folder, dict(swaps), {"__name__": "__main__"}

    def follow(self, block):
        said = ""
        if block.file:
            (self.folder / block.file).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / block.file).write_text(block.text, encoding="utf-8")
        elif block.language == "python":
            with _logged(block.place, "python"):
                said = self._python(block)
        else:
            for command in block.commands():
                status = next((n for text, n in block.statuses.items() if text in command), 0)
                with _logged(block.place, command):
                    said += self._shell(self._swapped(command), status)
        for text in block.says:
            assert text in said, f"{block.place} does not say {text!r}, but:\n{said}"

    def _swapped(self, text):
        for pattern, replacement in self.swaps.items():
            text = re.sub(pattern, replacement, text)
        return text

    def _python(self, block):
        with chdir(self.folder), redirect_stdout(io.StringIO()) as said:
            exec(compile(self._swapped(block.text), block.place, "exec"), self.names)
        return said.getvalue()

    def _shell(self, command, status):
        process = self.enter_context(
            subprocess.Popen(
                ["bash", "-e", "-o", "pipefail", "-c", command],
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                text=True,
                errors="replace",
                start_new_session=True,
            )
        )
        self.callback(_end, process)
        if SERVERS.search(command):
            said = process.stdout.readline()
            assert said, f"{command}\nended with status {process.wait()} before it served"
            return said
        said = process.communicate(timeout=TIMEOUT)[0]
        assert process.returncode == status, f"{command}\nstatus {process.returncode}\n{said}"
        return said


def _end(process):
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)


@contextmanager
def _logged(place, what):
    """`pytest -s` shows what each example costs."""
    before = _cpu_seconds()
    yield
    print(f"{_cpu_seconds() - before:5.1f} CPU s  {place}  {what.splitlines()[0]}")


def _cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)
