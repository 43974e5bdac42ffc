"""All the shell code there is. Users' text enters it only through `quote`."""

import os
import shlex
from collections.abc import Iterable, Mapping, Sequence

from launchers.job import Job

BASH = ["bash", "-s"]  # reads the script from its standard input, and leaves what follows to the program it starts
ERROR = "error: "


def quote(text: str) -> str:
    """One word, on one line, so that no part of it can be taken for an sbatch directive either."""
    if text.isprintable():
        return shlex.quote(text)
    return "$'" + "".join(_escaped(byte) for byte in os.fsencode(text)) + "'"


def join(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))


def exports(env: Mapping[str, str], prepended: Iterable[str] = ()) -> list[str]:
    rest = {name: f'"${{{name}:+:${name}}}"' for name in prepended}
    return [f"export {name}={quote(value)}{rest.get(name, '')}" for name, value in env.items()]


def node_script(job: Job, index: str, before: Sequence[str] = ()) -> str:
    """For BASH, on each node. `index` is shell code. The braces have all of it read before any is run."""
    return "\n".join(["{", *before, *boot(job, f"-m launchers.node {index}"), "}", ""])


def boot(job: Job, arguments: str) -> list[str]:
    """Lines that source the set-up scripts and then become Python. `arguments` is shell code."""
    enter = f"cd {quote(job.workdir)} 2>/dev/null || " + _fail(
        f"The working folder {job.workdir} is missing. Each node needs it at the same path."
    )
    lines = [f'fail() {{ printf \'{ERROR}%s: %s\\n\' "$HOSTNAME" "$1" >&2; exit 2; }}', enter]
    for entry in job.config.hw.setup_scripts:
        lines += _source(entry if isinstance(entry, list) else [entry])
    missing = f"launcher.python={job.python} is not a program here. Correct it, or the PYTHON variable."
    return [
        *lines,
        *([enter] if job.config.hw.setup_scripts else []),
        f"command -v {quote(job.python)} >/dev/null || {_fail(missing)}",
        f"exec {quote(job.python)} {arguments}",
    ]


def _source(choices: Sequence[str | None]) -> list[str]:
    paths = [path for path in choices if path]
    lines: list[str] = []
    for path in paths:
        failed = _fail(f"The set-up script {path} ended with a failure. If that is harmless, end it with `true`.")
        lines.append(
            f"{'elif' if lines else 'if'} [ -f {quote(path)} ]; then . {quote(path)} </dev/null >&2 || {failed}"
        )
    if None not in choices:
        missing = (
            f"The set-up script {' or '.join(paths)} is missing. Give its place as hw.setup_scripts, or change hw."
        )
        lines.append(f"else {_fail(missing)}")
    return [*lines, "fi"]


def _fail(message: str) -> str:
    return f"fail {quote(message)}"


def _escaped(byte: int) -> str:
    return chr(byte) if 32 <= byte < 127 and chr(byte) not in "\\'#" else f"\\x{byte:02x}"
