"""What Hydra prints for --cfg and --info. People paste it into bug reports, so its secrets are hidden."""

import contextlib
import io
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import yaml

from trainers.config.loading.arguments import Arguments
from trainers.config.secrets.detection import Secrets
from trainers.config.secrets.redaction import hide

_INFO_HEADER = "Config\n******\n"  # --info ends with the config, under this


@contextlib.contextmanager
def without_secrets(typed: Arguments, secrets: Secrets) -> Iterator[None]:
    flags = [part for flag in typed.flags for part in flag.split("=", 1)]
    is_info = bool({"--info", "-i"} & set(flags))
    if not (is_info or {"--cfg", "-c"} & set(flags)):
        yield
        return
    with contextlib.redirect_stdout(io.StringIO()) as output:
        yield
    head, body = "", output.getvalue()
    if is_info:
        head, header, body = body.partition(_INFO_HEADER)
        head += header
    packages = [value for flag, value in itertools.pairwise(flags) if flag in ("--package", "-p")]
    path = packages[-1].split(".") if packages and packages[-1] != "_global_" else []
    sys.stdout.write(head + _hidden(body, path, secrets))


def _hidden(printed: str, path: list[str], secrets: Secrets) -> str:
    """`printed` is the YAML of the node at `path`, or the bare value of one key."""
    is_bare = bool(path) and not printed.startswith("# @package")
    tree: Any = printed.removesuffix("\n") if is_bare else yaml.safe_load(printed)
    for name in reversed(path):
        tree = {name: tree}
    shown: Any
    shown, found = hide(tree or {}, secrets)
    if not found:
        return printed
    for name in path:
        shown = shown[name]
    if is_bare:
        return f"{shown}\n"
    comment = f"# @package {'.'.join(path)}\n" if path else ""
    return comment + yaml.safe_dump(shown, sort_keys=False, allow_unicode=True)
