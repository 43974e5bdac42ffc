"""Installs the wheels beside this file into the Python that runs it, with no network. Arguments go to `pip install`.

The machine's torch and transformers stay as they are. A library that the bundle lacks, or that cannot be installed
beside those two, is named and left out.
"""

import email
import importlib.metadata
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
KEPT = ("torch", "transformers")


def main() -> None:
    for name in KEPT:
        if not installed_version(name):
            sys.exit(f"error: {sys.executable} lacks {name}, which no bundle has. Use the Python that has it.")
    # As requirements, they also keep pip from moving their own dependencies out of their ranges.
    kept = [f"{name}=={installed_version(name)}" for name in KEPT]
    (project,) = FOLDER.glob("hydra_trainers-*.whl")
    failure = install("--no-deps", "--force-reinstall", str(project))
    if failure:
        sys.exit(f"error: {project.name} cannot be installed: {failure}")

    bundled = {normal_name(wheel.name.partition("-")[0]) for wheel in FOLDER.glob("*.whl")}
    for requirement in requirements(project):
        name = normal_name(re.split(r"[^\w.-]", requirement)[0])
        if name in bundled:
            failure = install(requirement, *kept)  # One at a time, so that a failure costs only that library.
        elif installed_version(name):
            failure = None
        else:
            failure = "it is not in the bundle"
        if failure:
            print(f"{name} is left out: {failure}", flush=True)
        else:
            print(f"{name} {installed_version(name)}", flush=True)
    print("Now run: python -m trainers doctor --acceptance")


def requirements(project: Path) -> list[str]:
    """Return the project's requirements, and those of the benchmark."""
    with zipfile.ZipFile(project) as wheel:
        (name,) = (name for name in wheel.namelist() if name.endswith(".dist-info/METADATA"))
        lines = email.message_from_bytes(wheel.read(name)).get_all("Requires-Dist", [])
    wanted = [line for line in lines if "extra ==" not in line or '"bench"' in line]
    return [line.partition(";")[0] for line in wanted]


def install(*arguments: str) -> str | None:
    """Run `pip install` on the bundle alone. Return its errors, or None if it succeeds."""
    # The machine's own settings for pip may name other folders of wheels, with another torch among them.
    env = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    argv = [sys.executable, "-m", "pip", "install", "--no-index", f"--find-links={FOLDER.as_uri()}", *sys.argv[1:]]
    result = subprocess.run([*argv, *arguments], env=env, capture_output=True, text=True, check=False)
    if not result.returncode:
        return None
    return " ".join(result.stderr.split()) or f"pip ended with status {result.returncode}"


def installed_version(name: str) -> str | None:
    importlib.invalidate_caches()
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def normal_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


if __name__ == "__main__":
    main()
