"""Whether the `torch` extra is installed, and the command that installs it."""

import json
import shlex
from importlib import metadata, util
from urllib.parse import unquote, urlsplit

from modelkiln.contract import ToolError

FOR_MODULES = ("torch", "onnxscript", "onnxruntime")
FOR_CHECKPOINTS = (*FOR_MODULES, "transformers")


def missing(modules: tuple[str, ...]) -> list[str]:
    return [name for name in modules if util.find_spec(name) is None]


def require(modules: tuple[str, ...], purpose: str) -> None:
    if absent := missing(modules):
        raise ToolError(
            f"{purpose} needs the torch extra, and this Python lacks {', '.join(absent)}. "
            f"Install it with: {install_command()}"
        )


def install_command() -> str:
    """Names the packages by where they came from, since no index has them."""
    return shlex.join(["pip", "install", _requirement("contract"), _requirement("export", "torch")])


def _requirement(package: str, extra: str = "") -> str:
    extra = extra and f"[{extra}]"
    try:
        origin = json.loads(
            metadata.distribution(f"modelkiln-{package}").read_text("direct_url.json") or "{}"
        )
    except metadata.PackageNotFoundError:
        origin = {}
    url, inner = origin.get("url"), origin.get("subdirectory")
    if url is None:
        return f"./packages/{package}{extra}"
    if repository := origin.get("vcs_info"):
        url = f"{repository['vcs']}+{url}@{repository['commit_id']}"
    elif url.startswith("file:") and not inner:
        return unquote(urlsplit(url).path) + extra
    return f"modelkiln-{package}{extra} @ {url}" + (f"#subdirectory={inner}" if inner else "")
