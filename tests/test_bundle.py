"""The bundle's installer, on made-up wheels in a new environment."""

import shutil
import subprocess
import sys
import zipfile

from tests.support import runs


def wheel(folder, name, version, *requirements):
    stem = f"{name}-{version}"
    headers = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    headers += [f"Requires-Dist: {requirement}" for requirement in requirements]
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{stem}.dist-info/METADATA", "\n".join(headers) + "\n")
        archive.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{stem}.dist-info/RECORD", "")
    return path


def test_it_keeps_torch_and_goes_on_without_what_cannot_be_had(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    (site,) = (tmp_path / "venv").glob("lib/*/site-packages")
    for own in (wheel(tmp_path, "torch", "2.11+vendor"), wheel(tmp_path, "transformers", "5.17")):
        shutil.unpack_archive(own, site, "zip")
    bundle = tmp_path / "a bundle"
    bundle.mkdir()
    shutil.copy(runs.ROOT / "tools" / "install_bundle.py", bundle / "install.py")
    extras = ['peer; extra == "bench"', 'linter; extra == "dev"']
    wheel(bundle, "hydra_trainers", "1", "torch", "absent", "demanding>=1", *extras)
    wheel(bundle, "demanding", "1", "helper")
    wheel(bundle, "helper", "1", "torch>=3")
    wheel(bundle, "peer", "1", "torch")
    wheel(bundle, "linter", "1")
    wheel(bundle, "torch", "3")

    result = subprocess.run([tmp_path / "venv/bin/python", bundle / "install.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    installed = {path.stem for path in site.glob("*.dist-info") if not path.name.startswith(("pip", "setuptools"))}
    assert installed == {"hydra_trainers-1", "peer-1", "torch-2.11+vendor", "transformers-5.17"}
    assert "absent is left out" in result.stdout and "demanding is left out" in result.stdout
