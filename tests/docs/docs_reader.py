"""Types a page's examples into one folder, in their order."""

import io
import os
import re
import signal
import subprocess
from contextlib import ExitStack, chdir, contextmanager, redirect_stdout, suppress

import docs_warm

# These are left running, once they have printed a line, until the page ends.
SERVERS = re.compile(r"modelkiln(-engine)? serve |examples/chat/serve\.py ")
USUAL_URL = re.compile(r"http://127\.0\.0\.1:8000")  # which may be taken, so any port is used
# These would change the machine or the tests' own environment, so a page must leave them out.
NEVER = re.compile(r"\b(sudo|pip (un)?install|npm install|ray start)\b")
TIMEOUT = 3600  # turns a hang into a failure


class Reader(ExitStack):
    """Each command has a shell of its own. The Python blocks share their names.

    With `warm`, a command that needs no shell goes through `docs_warm` instead.
    """

    def __init__(self, folder, swaps=(), warm=False):
        super().__init__()
        self.warm, self.forks_seconds = warm, 0
        self.folder, self.swaps, self.names = folder, dict(swaps), {"__name__": "__main__"}

    def follow(self, block):
        said = ""
        if block.file:
            (self.folder / block.file).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / block.file).write_text(block.text, encoding="utf-8")
        elif block.language == "python":
            with self._logged(block.place, "python"):
                said = self._python(block)
        else:
            for command in block.commands():
                status = next((n for text, n in block.statuses.items() if text in command), 0)
                with self._logged(block.place, command):
                    said += self._command(self._swapped(command), status)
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

    def _command(self, command, expected):
        code = re.sub(r"\s#.*", "", command)
        assert not NEVER.search(code), f"{command}\nneeds a `not run` comment"
        if SERVERS.search(command):
            return self._serve(command)
        if self.warm and (words := docs_warm.plain_words(command)):
            status, said, seconds = docs_warm.run(words, self.folder)
            self.forks_seconds += seconds
        else:
            process = self._start(command)
            said, status = process.communicate(timeout=TIMEOUT)[0], process.returncode
        assert status == expected, f"{command}\nstatus {status}\n{said}"
        return said

    def _serve(self, command):
        process = self._start(SERVERS.sub(r"\g<0>--port 0 ", command))
        said = process.stdout.readline()
        assert said, f"{command}\nended with status {process.wait()} before it served"
        self.swaps[USUAL_URL] = re.search(r"http://127\.0\.0\.1:\d+", said)[0]
        return said

    def _start(self, command):
        process = subprocess.Popen(
            ["bash", "-e", "-o", "pipefail", "-c", command],
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self.enter_context(process)
        self.callback(_end, process)
        return process

    @contextmanager
    def _logged(self, place, what):
        """`pytest -s` shows what each example costs."""
        before = sum(os.times()[:4]) + self.forks_seconds
        yield
        seconds = sum(os.times()[:4]) + self.forks_seconds - before
        print(f"{seconds:5.1f} CPU s  {place}  {what.splitlines()[0]}")


def _end(process):
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
