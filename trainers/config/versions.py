"""A notice for a library that is newer than the tests have run on. We rely on some of these libraries' internals."""

from packaging.version import Version

NEWEST_TESTED = {"deepspeed": "0.20.3", "transformers": "5.27.1"}  # as in constraints.txt


def untested_notice(library: str, version: str | None) -> str | None:
    """Return the notice, or None if this version needs none. A vendor's suffix does not make a version newer."""
    tested = NEWEST_TESTED[library]
    if version is None or Version(version).release <= Version(tested).release:
        return None
    return (
        f"{library} {version} is newer than {tested}, the newest that this trainer has been tested with. "
        f"If the run fails or its results look wrong, install {library}=={tested}."
    )
