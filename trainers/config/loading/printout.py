"""What Hydra prints for --cfg and --info. People paste it into bug reports, so its secrets are hidden."""

import contextlib
import io
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import yaml

from trainers.config.loading.arguments import Arguments, split_flags
from trainers.config.secrets.detection import Secrets
from trainers.config.secrets.redaction import hide_at

_INFO_HEADER = "Config\n******\n"  # --info ends with the config, under this.


@contextlib.contextmanager
def without_secrets(typed: Arguments, secrets: Secrets) -> Iterator[None]:
    """Hold back what Hydra prints within the block, if that is a config, and print it without its secrets."""
    flags = split_flags(typed.flags)
    prints_info = "--info" in flags or "-i" in flags
    prints_config = "--cfg" in flags or "-c" in flags
    if not (prints_info or prints_config):
        yield
        return
    with contextlib.redirect_stdout(io.StringIO()) as output:
        yield
    config_text = output.getvalue()
    if prints_info:
        info, header, config_text = config_text.partition(_INFO_HEADER)
        sys.stdout.write(info + header)
    sys.stdout.write(_redacted(config_text, _printed_path(flags), secrets))


def _printed_path(flags: list[str]) -> list[str]:
    """Return the path to the node that --package selects. As in Hydra, the last one counts."""
    packages = [value for flag, value in itertools.pairwise(flags) if flag in ("--package", "-p")]
    if not packages or packages[-1] == "_global_":
        return []
    return packages[-1].split(".")


def _redacted(printed: str, path: list[str], secrets: Secrets) -> str:
    """Return the text without secrets. It is the YAML of the node at `path`, or the bare value of one key."""
    is_bare = bool(path) and not printed.startswith("# @package")
    node: Any = printed.removesuffix("\n") if is_bare else yaml.safe_load(printed)
    if not node:
        return printed
    redacted, found = hide_at(path, node, secrets)
    if not found:
        return printed
    if is_bare:
        return f"{redacted}\n"
    comment = f"# @package {'.'.join(path)}\n" if path else ""
    return comment + yaml.safe_dump(redacted, sort_keys=False, allow_unicode=True)
