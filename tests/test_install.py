"""The package as users get it: a wheel, outside the checkout."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import runs, warm

SHIPPED = {"trainers": "trainers", "launchers": "launchers", "hydra_plugins": "hydra_plugins", "conf": "trainers/conf"}


@pytest.mark.launch
def test_a_wheel_has_every_file_and_sweeps(sft, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in SHIPPED:
        shutil.copytree(runs.ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    files = {
        f"{to}/{p.relative_to(source / name)}" for name, to in SHIPPED.items() for p in (source / name).rglob("*.*")
    }
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(runs.ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", f"--wheel-dir={tmp_path}", source], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == files

    subprocess.run([*pip, "install", "--no-deps", f"--target={site}", wheel], check=True)
    (site / "trainers/conf/optim/only_here.yaml").write_text("name: adamw\neps: 0.5\n")
    words = ["-m", *sft, "hw=cpu", "hw.kernels=native", "optim=only_here", "seed=1,2", "output_dir=all"]
    result = runs.command(*words, cwd=tmp_path, env=warm.environment(site) | {"TRAINERS_CACHE": "cache"})
    assert result.returncode == 0, result.stderr
    assert [runs.summary(tmp_path / "all" / job)["steps"] for job in "01"] == [3, 3]
    assert runs.summary(tmp_path / "all/0")["kernels"] == "c" and any((tmp_path / "cache/kernels").iterdir())
    assert (tmp_path / "all/report.html").exists()
