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
from collections.abc import Set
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
    options = parse_arguments()
    left_out = {canonicalize_name(name) for name in (*ON_THE_MACHINE, *options.without)}
    target_options = [f"--platform={tag}" for tag in options.platform]
    if options.python_version:
        target_options.append(f"--python-version={options.python_version}")

    with tempfile.TemporaryDirectory() as temporary:
        resolved = collect_wheels(Path(temporary), left_out, target_options)
        # An earlier bundle is replaced only now that this one is complete.
        options.folder.mkdir(parents=True, exist_ok=True)
        for wheel in options.folder.glob("*.whl"):
            wheel.unlink()
        shutil.copytree(resolved, options.folder, dirs_exist_ok=True)
    shutil.copy(ROOT / "tools" / "install_bundle.py", options.folder / "install.py")
    report(options.folder)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bundle", description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=ROOT / "bundle", help="its wheels are replaced")
    parser.add_argument("--python-version", help="of the other machine, such as 3.12; by default this one's")
    parser.add_argument("--platform", nargs="+", default=[], help="pip's tags, such as manylinux2014_aarch64")
    parser.add_argument("--without", nargs="+", default=[], help="packages to leave out, with what only they need")
    return parser.parse_args()


def collect_wheels(work: Path, left_out: Set[str], target_options: list[str]) -> Path:
    """Build or download all wheels of the bundle within `work`, and return the folder that has them."""
    to_build = [requirement for name, requirement in SOURCE_ONLY.items() if name not in left_out]
    project = build_wheels(work, to_build)
    empty_wheels = [write_empty_wheel(work, name) for name in sorted(left_out)]
    resolved = work / "resolved"
    options = ["--only-binary=:all:", f"--find-links={project.parent}", f"--dest={resolved}", *target_options]
    pip("download", *options, f"{project}[bench]", *empty_wheels)
    for wheel in empty_wheels:
        (resolved / wheel.name).unlink()
    return resolved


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
    """Write a wheel that has the package's name and nothing else, and return its path."""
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
    listed = ", ".join(f"{name} {sizes[name]:.1f}" for name in largest)
    print(f"{folder} has {len(sizes)} wheels, {sum(sizes.values()):.1f} MiB in all.")
    print(f"The largest, in MiB: {listed}.")
    print(f"On the other machine, run `python {folder.name}/install.py` with the Python that has torch.")


if __name__ == "__main__":
    main()
