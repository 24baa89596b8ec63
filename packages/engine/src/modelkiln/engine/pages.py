"""Who holds each page of the KV cache, and which pages a later prompt may use again.

A full page is named by a hash of all that its keys and values depend on: the name of the page
before, its tokens and images, and at the start the adapter and the rotary offset. The hash is
cryptographic, or one caller could craft a prompt that changes another's answer.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable

from modelkiln.engine.runners.abi import PAGE_SLOTS
from modelkiln.engine.sequence import Sequence


class Pages:
    def __init__(self, remembered: int, most: int) -> None:
        """Named pages that nobody holds stay until the cache has grown to `remembered` pages.

        That rises towards `most` only as evicted pages are missed, so text that never comes again
        takes no more memory than its request did.
        """
        self.end = 0  # no page from here on holds anything
        self._remembered, self._most = remembered, most
        # Freed pages are used again, lowest first, before a fresh one commits more memory.
        self._freed: list[int] = []
        self._named: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._idle: dict[int, bytes] = {}  # those of them that nobody holds, likewise
        self._evicted: OrderedDict[bytes, None] = OrderedDict()  # the latest `most` names

    def extend(self, sequence: Sequence, slots: int) -> None:
        while len(sequence.pages) * PAGE_SLOTS < slots:
            sequence.pages.append(self._take())

    def reuse(self, sequence: Sequence) -> None:
        """Skip whatever is already computed. The last token is run anyway, for its logits."""
        if not self._remembered or not sequence.shares:
            return
        full = (len(sequence.tokens) - 1) // PAGE_SLOTS
        for number in range(sequence.cached // PAGE_SLOTS, full):
            if (page := self._named.get(_name(sequence, number))) is None:
                self._miss(sequence, range(number, full))
                return
            self._share(sequence, number, page)
            end = (number + 1) * PAGE_SLOTS
            if len(sequence.tokens) == sequence.prompt_tokens:
                sequence.reused += end - sequence.cached
            sequence.cached = end

    def remember(self, sequence: Sequence) -> None:
        """Offer its full pages to others. They are never written again."""
        if not self._remembered or not sequence.shares:
            return
        # Backwards, so that the end of a text is evicted before the start that it needs.
        for number in reversed(range(sequence.cached // PAGE_SLOTS)):
            name = _name(sequence, number)
            page = self._named.setdefault(name, sequence.pages[number])
            self._share(sequence, number, page)
            self._named.move_to_end(name)

    def collect(self, holders: Iterable[Sequence]) -> None:
        """Find again what is free. With no counts to keep, an interrupt cannot leak a page."""
        held = {page for sequence in holders for page in sequence.pages}
        idle = {page: name for name, page in self._named.items() if page not in held}
        end = max(held | idle.keys(), default=-1) + 1
        freed = [page for page in reversed(range(end)) if page not in held and page not in idle]
        self._idle, self._freed, self.end = idle, freed, end

    def _miss(self, sequence: Sequence, numbers: range) -> None:
        for number in numbers:
            if (name := _name(sequence, number)) not in self._evicted:
                return
            del self._evicted[name]
            self._remembered = min(max(self._remembered, self.end) + 1, self._most)

    def _share(self, sequence: Sequence, number: int, page: int) -> None:
        self._idle.pop(page, None)
        if number == len(sequence.pages):
            sequence.pages.append(page)
        elif (own := sequence.pages[number]) != page:
            sequence.pages[number] = page
            self._freed.append(own)

    def _take(self) -> int:
        if self._freed:
            return self._freed.pop()
        if self._idle and self.end >= self._remembered:
            page = next(iter(self._idle))
            self._named.pop(name := self._idle.pop(page), None)
            self._evicted[name] = None
            if len(self._evicted) > self._most:
                self._evicted.popitem(last=False)
            return page
        self.end += 1
        return self.end - 1


def _name(sequence: Sequence, number: int) -> bytes:
    names, images = sequence.names, sequence.images
    while len(names) <= number:
        start = len(names) * PAGE_SLOTS
        adapter = None if sequence.adapter is None else sequence.adapter.version
        name = hashlib.sha256(names[-1] if names else f"{adapter} {sequence.offset};".encode())
        name.update(array("i", sequence.tokens[start : start + PAGE_SLOTS]))
        for at in range(start, start + PAGE_SLOTS) if images else ():
            assert images is not None
            position, line = images.position(at), images.embeddings.get(at, b"")
            if line or position != (at, at, at):
                name.update(array("i", (at, *position, len(line))))
                name.update(line)
        names.append(name.digest())
    return names[number]
