"""All the shell code there is. Users' text enters it only through `quote`."""

import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from launchers.job import Job

BASH = ["bash", "-s"]  # reads the script from its standard input, and leaves what follows to the program it starts
ERROR = "hydra-trainers: error: "  # where other programs write too
_FAILURES = [
    f"""fail() {{ printf '{ERROR}%s: %s\\n' "$HOSTNAME" "$1" >&2; exit 2; }}""",
    'no_folder() { fail "The working folder $1 is missing. Each node needs it at the same path."; }',
    'no_python() { fail "launcher.python=$1 is not a program here. Correct it, or the PYTHON variable."; }',
    'no_script() { fail "The set-up script $1 is missing. Give its place as hw.setup_scripts, or change hw."; }',
    """broken() { fail "The set-up script $1 ended with a failure. If that is harmless, end it with 'true'."; }""",
]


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
    return "\n".join(["{", *before, *boot(job, f"-m launchers.node.agent {index}"), "}", ""])


def boot(job: Job, arguments: str, only_from: Path | None = None) -> list[str]:
    """Lines that source the set-up scripts and then become Python. `arguments` is shell code."""
    enter, python = f"cd {quote(job.workdir)} 2>/dev/null || no_folder {quote(job.workdir)}", quote(job.python)
    lines = [enter]
    for entry in job.config.hw.setup_scripts:  # at the top level: in a function, a script's `declare` would be local
        choices = entry if isinstance(entry, list) else [entry]
        paths = [path for path in choices if path]
        for index, path in enumerate(map(quote, paths)):
            lines += [f"{'elif' if index else 'if'} [ -f {path} ]; then", f"  . {path} </dev/null >&2 || broken {path}"]
        lines += ["fi"] if None in choices else ["else", f"  no_script {quote(' or '.join(paths))}", "fi"]
    lines += [enter] if len(lines) > 1 else []
    if only_from:  # a copy of a run's folder would otherwise train the original
        advice = "This script belongs to the run in $1. For a copy, give the command its output_dir."
        lines[:0] = [
            f'elsewhere() {{ fail "{advice}"; }}',
            f"[ . -ef {(own := quote(str(only_from)))} ] || elsewhere {own}",
        ]
    lines.insert(0, "HOSTNAME=$(uname -n)  # Slurm hands down the first node's")
    return [*_FAILURES, *lines, f"command -v {python} >/dev/null || no_python {python}", f"exec {python} {arguments}"]


def _escaped(byte: int) -> str:
    return chr(byte) if 32 <= byte < 127 and chr(byte) not in "\\'#" else f"\\x{byte:02x}"
