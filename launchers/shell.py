"""All the shell code there is. Users' text enters it only through `quote`."""

import os
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from launchers.job import Job

BASH = ["bash", "-s"]  # It reads its script from standard input, and leaves the rest to the program that it starts.
ERROR = "hydra-trainers: error: "  # It marks our messages in output that other programs write to as well.

_ERROR_FUNCTIONS = [
    f"""fail() {{ printf '{ERROR}%s: %s\\n' "$HOSTNAME" "$1" >&2; exit 2; }}""",
    'no_folder() { fail "The working folder $1 is missing. Each node needs it at the same path."; }',
    'no_python() { fail "launcher.python=$1 is not a program here. Correct it, or the PYTHON variable."; }',
    'no_script() { fail "The set-up script $1 is missing. Give its place as hw.setup_scripts, or change hw."; }',
    """broken() { fail "The set-up script $1 ended with a failure. If that is harmless, end it with 'true'."; }""",
]


def quote(text: str) -> str:
    """Return the text as one word on one line, so that no part of it can be taken for an sbatch directive either."""
    if text.isprintable():
        return shlex.quote(text)
    escaped = "".join(_escape(byte) for byte in os.fsencode(text))
    return f"$'{escaped}'"


def join(words: Iterable[str]) -> str:
    return " ".join(quote(word) for word in words)


def exports(env: Mapping[str, str], prepended: Collection[str] = ()) -> list[str]:
    """Return the lines that set the variables. Those in `prepended` keep their present value behind the new one."""
    lines = []
    for name, value in env.items():
        line = f"export {name}={quote(value)}"
        if name in prepended:
            line += f'"${{{name}:+:${name}}}"'
        lines.append(line)
    return lines


def node_script(job: Job, index: str, before: Sequence[str] = ()) -> str:
    """Return the script with which BASH starts a node's agent. `index` and the lines `before` are shell code."""
    return as_block([*before, *boot(job, f"-m launchers.node.agent {index}")])


def as_block(lines: Sequence[str]) -> str:
    """Return a script for BASH. The braces have all of it read before any of it is run."""
    return "\n".join(["{", *lines, "}", ""])


def boot(job: Job, arguments: str, only_from: Path | None = None) -> list[str]:
    """Return the lines that source the set-up scripts and then become Python. `arguments` is shell code.

    With `only_from` they refuse to start in another folder, where a copy of a run would train the original.
    """
    lines = [*_ERROR_FUNCTIONS, "HOSTNAME=$(uname -n)  # Slurm hands down the first node's"]
    if only_from:
        own_folder = quote(str(only_from))
        advice = "This script belongs to the run in $1. For a copy, give the command its output_dir."
        lines.append(f'elsewhere() {{ fail "{advice}"; }}')
        lines.append(f"[ . -ef {own_folder} ] || elsewhere {own_folder}")

    workdir = quote(job.workdir)
    enter_workdir = f"cd {workdir} 2>/dev/null || no_folder {workdir}"
    lines.append(enter_workdir)
    for choices in job.config.hw.script_choices:
        lines += _source_first(choices)
    if job.config.hw.setup_scripts:
        lines.append(enter_workdir)  # A script may have left it.

    python = quote(job.python)
    lines.append(f"command -v {python} >/dev/null || no_python {python}")
    lines.append(f"exec {python} {arguments}")
    return lines


def _source_first(choices: Sequence[str | None]) -> list[str]:
    """Return the lines that source the first of these scripts that exists. A None among them allows none to.

    They are no shell function, since within one a script's `declare` would be local.
    """
    paths = [path for path in choices if path]
    lines = []
    for index, path in enumerate(paths):
        keyword = "if" if index == 0 else "elif"
        lines.append(f"{keyword} [ -f {quote(path)} ]; then")
        lines.append(f"  . {quote(path)} </dev/null >&2 || broken {quote(path)}")
    if None not in choices:
        lines.append("else")
        lines.append(f"  no_script {quote(' or '.join(paths))}")
    lines.append("fi")
    return lines


def _escape(byte: int) -> str:
    character = chr(byte)
    if character.isascii() and character.isprintable() and character not in "\\'#":
        return character
    return f"\\x{byte:02x}"
