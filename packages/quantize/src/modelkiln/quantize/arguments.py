"""Reading the command line as transformers.js's script did, and showing its options in groups.

That script used argparse, where an option may take several words or none. Here each is rewritten
as `--option=word` before the usual parser sees it.
"""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from modelkiln.quantize.modes import MODES

_LISTS = ("modes", "op_block_list")
_SWITCHES = ("is_symmetric", "per_channel", "reduce_range")  # these may be followed by a truth
_OPTIONAL = "evaluate"  # and this by a file
_TRUTHS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0"), False),
}
_TYPE = re.compile(r"[A-Z][A-Za-z0-9]*")


class Parser(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {
            flag: param
            for param in self.get_params(ctx)
            for flag in (*param.opts, *param.secondary_opts)
            if flag.startswith("-")
        }
        return super().parse_args(ctx, _one_word_each(args, options))

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups = defaultdict(list)
        for param in self.get_params(ctx):
            if record := param.get_help_record(ctx):
                usual = "Arguments" if param.param_type_name == "argument" else "Other"
                groups[getattr(param, "rich_help_panel", None) or usual].append(record)
        for title in sorted(groups, key=lambda title: title == "Other"):
            with formatter.section(title):
                formatter.write_dl(groups[title])


def _one_word_each(args: list[str], options: dict[str, Any]) -> list[str]:
    end = args.index("--") if "--" in args else len(args)
    words: list[str] = []
    loose: list[int] = []  # the places in `words` of those that could be the source instead
    has_source, at = end < len(args) - 1, 0
    blocks = any(word.replace("_", "-").startswith("--op-block-list") for word in args[:end])
    while at < end:
        word, at = args[at], at + 1
        if blocks and _TYPE.fullmatch(word) and not Path(word).exists():
            words.append(f"--op_block_list={word}")  # the list goes on after another option
            continue
        flag, equals, value = word.partition("=")
        param = options.get(flag)
        following = next((i for i in range(at, end) if args[i].startswith("-")), end) - at
        has_source |= not word.startswith("-") or getattr(param, "name", "") == "input_folder"
        if param is None:
            attached = word[:2] in options or not word.startswith("-")  # as in -oout
            words += [word] if attached else [flag]
        elif param.name in _SWITCHES and flag in param.opts:
            if not equals and following and args[at].lower() in _TRUTHS:
                value, at = args[at], at + 1
            truth = _TRUTHS.get(value.lower() or "true")
            words.append(word if truth is None else flag if truth else param.secondary_opts[0])
        elif param.name in _LISTS and (equals or following):
            if not equals:
                value, at, following = args[at], at + 1, following - 1
            loose += range(len(words) + 1, len(words) + 1 + following)
            words += [f"{flag}={item}" for item in (value, *args[at : at + following])]
            at += following
        elif param.name == _OPTIONAL and not equals:
            loose += [len(words)] if following else []
            words.append(f"{flag}={args[at] if following else ''}")
            at += bool(following)
        else:
            count = 0 if equals or param.is_flag else 1
            words += args[at - 1 : at + count]
            at += count
    if loose and not has_source:
        _give_back_source(words, loose, options)
    return words + args[end:]


def _give_back_source(words: list[str], loose: list[int], options: dict[str, Any]) -> None:
    """The source came after a list, or after --eval. It is the word that is most like one."""

    def likeness(place: int) -> tuple[bool, ...]:
        flag, _, word = words[place].partition("=")
        in_list, path = options[flag].name in _LISTS, Path(word)
        is_name = word in MODES or bool(_TYPE.fullmatch(word))
        return not is_name, path.exists(), in_list, path.is_dir()

    place = max(reversed(loose), key=likeness)
    if any(likeness(place)[:2]):
        flag, _, word = words[place].partition("=")
        words[place : place + 1] = [word] if options[flag].name in _LISTS else [f"{flag}=", word]
