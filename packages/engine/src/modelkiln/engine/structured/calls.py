"""Taking the calls out of an answer as it comes. A grammar has made sure of their form."""

import re
import secrets
import string
from collections.abc import Iterable

from modelkiln.engine.results import ToolCall
from modelkiln.engine.text.call_formats import CallFormat

_ID_LETTERS, _ID_LENGTH = string.ascii_letters + string.digits, 9  # as Mistral's templates need


class Trigger:
    """The text that makes the rest of an answer a call."""

    def __init__(self, form: CallFormat, names: Iterable[str], after_text: bool) -> None:
        """Unless `after_text`, a call is the whole answer."""
        self._texts = [form.marker]
        if not form.marker:
            self._texts = [form.before + name + form.middle for name in names]
            self._texts += [form.lead] * bool(form.lead)
        self._anywhere = after_text and bool(form.marker)

    def find(self, text: str, old: int = 0) -> int | None:
        """Where a call starts. None starts and is known within the first `old` characters."""
        if self._anywhere:
            (marker,) = self._texts
            return at if (at := text.find(marker, max(old - len(marker), 0))) >= 0 else None
        body = text.lstrip(string.whitespace)
        return len(text) - len(body) if body.startswith(tuple(self._texts)) else None

    def undecided(self, text: str) -> int | None:
        """Where the end of `text` begins that may yet lead to a call. None if none can come."""
        if not self._anywhere:
            body = text.lstrip(string.whitespace)
            return 0 if any(each.startswith(body) for each in self._texts) else None
        (marker,) = self._texts
        length = next(n for n in reversed(range(len(marker))) if text.endswith(marker[:n]))
        return len(text[: len(text) - length].rstrip())


class CallReader:
    def __init__(self, form: CallFormat, trigger: Trigger) -> None:
        self.count = 0  # of the calls that have begun
        self._trigger: Trigger | None = trigger
        before = re.escape(form.before.rpartition("\n")[2])
        self._head = re.compile(f"{before}(.+?){re.escape(form.middle)}")
        self._held, self._calling = "", False
        self._unread: list[ToolCall] = []
        # Within the arguments.
        self._depth: int | None = None
        self._in_string = self._escaped = False

    def push(self, text: str, last: bool) -> str:
        """What is now known to be the answer's own text."""
        if self._trigger is None:
            return text
        self._held, own = self._held + text, ""
        if not self._calling:
            if (start := self._trigger.find(self._held)) is None:
                return self._release(
                    len(self._held) if last else self._trigger.undecided(self._held)
                )
            own, self._calling = self._release(start).rstrip(), True
        while self._held and (self._depth is not None or self._begin()):
            self._extend()
        return own

    @property
    def whole(self) -> int:
        """How many of the calls have all their arguments."""
        return self.count - (self._depth is not None)

    def take(self) -> tuple[ToolCall, ...]:
        """What has come of the calls since it was last asked."""
        found, self._unread = tuple(self._unread), []
        return found

    def _release(self, end: int | None) -> str:
        if end is None:
            self._trigger, end = None, len(self._held)
        text, self._held = self._held[:end], self._held[end:]
        return text

    def _begin(self) -> bool:
        if (head := self._head.search(self._held)) is None:
            return False
        name = "".join(secrets.choice(_ID_LETTERS) for _ in range(_ID_LENGTH))
        self._unread.append(ToolCall(self.count, name, head[1], ""))
        self.count, self._depth, self._held = self.count + 1, 0, self._held[head.end() :]
        return True

    def _extend(self) -> None:
        end = 0
        while end < len(self._held) and self._depth is not None:
            character, end = self._held[end], end + 1
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth = (self._depth + (1 if character == "{" else -1)) or None
        if not end:
            return
        if not self._unread or self._unread[-1].index != self.count - 1:
            self._unread.append(ToolCall(self.count - 1, "", "", ""))
        self._unread[-1].arguments += self._release(end)
