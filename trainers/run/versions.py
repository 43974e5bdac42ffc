"""The code and libraries that a machine has: whether two machines agree, and whether the tests have run on them."""

import contextlib
import hashlib
import importlib.metadata
import importlib.util
from collections.abc import Mapping
from pathlib import Path

from packaging.version import Version

from trainers.config.inputs import differing

LIBRARIES = ("torch", "transformers", "peft", "deepspeed")
# We rely on some of these libraries' internals.
NEWEST_TESTED = {"deepspeed": "0.20.3", "transformers": "5.27.1"}  # as in constraints.txt


def code_digests() -> dict[str, str]:
    """Return a digest of each of our source files, by its path."""
    digests = {}
    for package in ("launchers", "trainers"):
        spec = importlib.util.find_spec(package)
        assert spec and spec.origin
        root = Path(spec.origin).parent
        for path in [*root.rglob("*.py"), *root.rglob("*.[ch]")]:
            digests[str(path.relative_to(root.parent))] = hashlib.sha256(path.read_bytes()).hexdigest()[:8]
    return digests


def installed() -> dict[str, str]:
    """Return the versions of those of LIBRARIES that this machine has."""
    found = {}
    for name in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def other_code(name: str, digests: Mapping[str, str], first_name: str, first: Mapping[str, str]) -> str | None:
    """Return the message for two machines whose `code_digests` differ, or None."""
    files = differing(first, digests)
    if not files:
        return None
    more = f" and {len(files) - 1} more" if len(files) > 1 else ""
    return f"{name} has other code than {first_name}, in {files[0]}{more}. Install the same on each."


def other_library(name: str, versions: Mapping[str, str], first_name: str, first: Mapping[str, str]) -> str | None:
    """Return the message for two machines whose versions differ, or None. A missing library is named when needed."""
    for library in differing(first, versions):
        if library in first and library in versions:
            difference = f"{name} has {library} {versions[library]}, and {first_name} has {first[library]}"
            return f"{difference}. Install the same on each."
    return None


def untested_notice(library: str, version: str | None) -> str | None:
    """Return the notice, or None if this version needs none. A vendor's suffix does not make a version newer."""
    tested = NEWEST_TESTED[library]
    if version is None or Version(version).release <= Version(tested).release:
        return None
    return (
        f"{library} {version} is newer than {tested}, the newest that this trainer has been tested with. "
        f"If the run fails or its results look wrong, install {library}=={tested}."
    )
