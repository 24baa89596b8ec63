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
        self._idle: OrderedDict[int, bytes] = OrderedDict()  # those that nobody holds, likewise
        self._released: list[tuple[int, bytes]] = []  # since the last `collect`, with any name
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

    def remember(self, sequence: Sequence, *, only_new: bool = False) -> None:
        """Offer its full pages to others. They are never written again."""
        if not self._remembered or not sequence.shares:
            return
        # Backwards, so that the end of a text is evicted before the start that it needs.
        for number in reversed(range(sequence.cached // PAGE_SLOTS)):
            name = _name(sequence, number)
            if only_new and self._named.get(name) == sequence.pages[number]:
                return
            page = self._named.setdefault(name, sequence.pages[number])
            self._share(sequence, number, page)
            self._named.move_to_end(name)

    def release(self, sequence: Sequence) -> None:
        """Take its pages, for the next `collect` to sort out."""
        pages, names = sequence.pages[:], sequence.names
        del sequence.pages[:]
        for number in reversed(range(len(pages))):
            self._released.append((pages[number], names[number] if number < len(names) else b""))

    def collect(self, holders: Iterable[Sequence]) -> None:
        """Free the released pages that nobody holds, in a time that idle pages do not add to."""
        held = {page for sequence in holders for page in sequence.pages}
        released, self._released = self._released, []
        freed, end = set(self._freed), self.end
        for page, name in released:
            if page in held:
                continue
            if self._named.get(name) == page:
                self._idle[page] = name
                self._idle.move_to_end(page)
            else:
                freed.add(page)
        if len(held) + len(self._idle) + len(freed) != end:  # an interrupt has lost some
            named = self._named.items()
            self._idle = OrderedDict((page, name) for name, page in named if page not in held)
            freed = set(range(end)) - held - self._idle.keys()
        while end - 1 in freed:
            freed.remove(end := end - 1)
        self._freed, self.end = sorted(freed, reverse=True), end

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
