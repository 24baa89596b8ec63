"""Telling the linker's flags from the compiler's, as `build.toml` has one list for both."""

from collections.abc import Iterable

# The word after one of these is its value, whatever it looks like.
_PASS_ON = ("-X", "-mllvm", "--compiler-options", "--ptxas-options")
# nvcc's own options that look like libraries.
_NOT_LIBRARIES = ("-lineinfo", "-ldir", "-lto", "-ltoir", "-lib", "-link")


def split_flags(flags: Iterable[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The compiler's, and the linker's: `-l`, `-L` and `-Wl,`, each as one word."""
    compiler: list[str] = []
    linker: list[str] = []
    words = iter(flags)
    for word in words:
        if word in ("-l", "-L"):
            linker.append(word + next(words, ""))
        elif word.startswith(("-l", "-L", "-Wl,")) and word.partition("=")[0] not in _NOT_LIBRARIES:
            linker.append(word)
        else:
            compiler.append(word)
            if word.startswith(_PASS_ON) and not {"=", " "} & set(word):
                compiler += filter(None, [next(words, "")])
    return tuple(compiler), tuple(linker)
