"""`make bundle`: the project and what it needs beyond torch and transformers, as wheels for a machine with no network.

pip has no way to leave a dependency out. So each package that is not to travel is replaced by an empty wheel, which
satisfies the resolver and has no dependencies of its own, and which is deleted afterwards.
"""

import argparse
import importlib.metadata
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).resolve().parent.parent
CONSTRAINTS = ROOT / "constraints.txt"
SOURCES = ("conf", "hydra_plugins", "launchers", "trainers", "pyproject.toml", "README.md", "LICENSE")
ON_THE_MACHINE = ("torch", "transformers", "numpy", "sympy")  # The first two bring the others.
# These have no wheel on PyPI. Both are pure Python, so a wheel built here serves any machine.
SOURCE_ONLY = {"deepspeed": "deepspeed", "antlr4-python3-runtime": "antlr4-python3-runtime==4.9.*"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bundle", description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=ROOT / "bundle", help="its wheels are replaced")
    parser.add_argument("--python-version", help="of the other machine, such as 3.12; by default this one's")
    parser.add_argument("--platform", nargs="+", default=[], help="pip's tags, such as manylinux2014_aarch64")
    parser.add_argument("--without", nargs="+", default=[], help="packages to leave out, with what only they need")
    options = parser.parse_args()
    absent = {canonicalize_name(name) for name in (*ON_THE_MACHINE, *options.without)}
    target = [f"--platform={tag}" for tag in options.platform]
    if options.python_version:
        target.append(f"--python-version={options.python_version}")

    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        project = build_wheels(work, [wanted for name, wanted in SOURCE_ONLY.items() if name not in absent])
        empty = [write_empty_wheel(work, name) for name in sorted(absent)]
        places = [f"--find-links={project.parent}", f"--dest={work / 'resolved'}"]
        pip("download", "--only-binary=:all:", *places, *target, f"{project}[bench]", *empty)
        for wheel in empty:
            (work / "resolved" / wheel.name).unlink()
        # An earlier bundle is replaced only now that this one is complete.
        options.folder.mkdir(parents=True, exist_ok=True)
        for wheel in options.folder.glob("*.whl"):
            wheel.unlink()
        shutil.copytree(work / "resolved", options.folder, dirs_exist_ok=True)
    shutil.copy(ROOT / "tools" / "install_bundle.py", options.folder / "install.py")
    report(options.folder)


def pip(command: str, *arguments: str | Path) -> None:
    argv = [sys.executable, "-m", "pip", command, "--quiet", f"--constraint={CONSTRAINTS}", *map(str, arguments)]
    if subprocess.run(argv, check=False).returncode:
        sys.exit(f"error: `pip {command}` has failed, so no bundle is written. Its own message is above.")


def build_wheels(work: Path, requirements: list[str]) -> Path:
    """Build the project and the requirements into one folder, and return the project's wheel."""
    source = work / "source"  # A copy, since setuptools would ship whatever an earlier build has left in build/.
    source.mkdir()
    for name in SOURCES:
        copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
        copy(ROOT / name, source / name)
    pip("wheel", "--no-deps", f"--wheel-dir={work / 'built'}", source, *requirements)
    (project,) = (work / "built").glob("hydra_trainers-*.whl")
    return project


def write_empty_wheel(folder: Path, name: str) -> Path:
    version = likely_version(name)
    stem = f"{name.replace('-', '_')}-{version}"
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    return path


def likely_version(name: str) -> str:
    """Return a version that the other packages accept: the pinned one, or else the one that is installed here."""
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", CONSTRAINTS.read_text(), re.MULTILINE))
    if name in pins:
        return pins[name]
    try:
        return Version(importlib.metadata.version(name)).public
    except importlib.metadata.PackageNotFoundError:
        sys.exit(f"error: --without {name}: the project has no such dependency installed. Check the name.")


def report(folder: Path) -> None:
    sizes = {wheel.name.partition("-")[0]: wheel.stat().st_size / 2**20 for wheel in folder.glob("*.whl")}
    largest = sorted(sizes, key=lambda name: sizes[name], reverse=True)[:6]
    print(f"{folder} has {len(sizes)} wheels, {sum(sizes.values()):.1f} MiB in all.")
    print(f"The largest, in MiB: {', '.join(f'{name} {sizes[name]:.1f}' for name in largest)}.")
    print(f"On the other machine, run `python {folder.name}/install.py` with the Python that has torch.")


if __name__ == "__main__":
    main()
