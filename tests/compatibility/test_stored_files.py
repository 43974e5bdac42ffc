"""What a release has stored opens whole, and leads to the weights and metrics that the release reaches."""

import csv
import fnmatch
import json
import os
import shutil
import sqlite3
import subprocess
from contextlib import closing

import datasets
import huggingface_hub.constants
import pytest

from tests.compatibility import stored
from tests.compatibility.stored import PROMISED
from tests.support import runs

EXPECTED = [(release, name.removeprefix("expected/")) for release, name in stored.cases("run.json")]
NEW = [(release, name) for release, name in EXPECTED if name.startswith("new/")]
WITH_OWN_TESTS = ("prepared", "finished", "finished_epoch")
STOPPED = [case for case in stored.cases("checkpoints/step-2/state.json") if case[1] not in WITH_OWN_TESTS]
# These go on once more from the first checkpoint that today's code writes, which must carry all that the old one had.
RESUMED_TWICE = ("ppo", "pretrain", "lora_chat", "moments_8bit", "prepared")

each_release = pytest.mark.parametrize("release", stored.RELEASES)


def resume(run, name):
    assert runs.summary(run)["status"] == "interrupted"
    rows = runs.metrics(run)
    words = [*stored.last_command(run), "checkpoint.every=1"]
    runs.here(run, *words)
    stored.assert_ends_as_released(run, name)
    stored.assert_kept(run, rows)
    if name in RESUMED_TWICE:
        rows = runs.metrics(run)[:-1]
        shutil.rmtree(run / "checkpoints/step-4")
        shutil.rmtree(run / "final")
        runs.here(run, *words)
        stored.assert_ends_as_released(run, name)
        stored.assert_kept(run, rows)


@pytest.mark.parametrize(("release", "name"), STOPPED)
def test_a_stopped_run_resumes(work, name):
    resume(work / name, name)


@pytest.mark.parametrize(("release", "name"), NEW)
def test_a_new_run_reads_stored_files_and_the_manuals_code(work, name):
    run = runs.here(work / name, *stored.expected(name)["words"])
    stored.assert_ends_as_released(run, name)
    if name == "new/environment":
        fields = {field for step in runs.rollouts(run) for sample in step for field in sample}
        assert fields >= set(PROMISED["fields"]["rollouts"])


@each_release
def test_a_prepared_run_resumes_from_its_pins(work, monkeypatch):
    """The hub's clients are offline, and their caches cannot tell which files these names stand for."""
    monkeypatch.setenv(PROMISED["variables"]["cache"], str(work / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(work / "hf/hub"))
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    resume(work / "prepared", "prepared")


@each_release
def test_a_run_that_has_finished_its_epoch_stays_as_it_is(work):
    """Under 0.1.0 it has gone past the epoch's end."""
    run = work / "finished_epoch"
    rows, model = runs.metrics(run), (run / "final/model.safetensors").read_bytes()
    runs.here(run, *stored.last_command(run))
    assert runs.summary(run)["status"] == "finished"
    assert runs.metrics(run) == rows
    assert (run / "final/model.safetensors").read_bytes() == model


@pytest.mark.launch
@each_release
def test_the_command_takes_a_finished_run_further(work):
    run = work / "finished"
    rows = runs.metrics(run)
    words = [word for word in stored.last_command(run) if not word.startswith("train.steps=")]
    result = runs.command(*words, "train.steps=4", cwd=work)
    assert result.returncode == PROMISED["exit statuses"]["finished"], result.stderr
    stored.assert_ends_as_released(run, "finished")
    stored.assert_kept(run, rows)
    assert not stored.missing_files(run, "lora")


@pytest.mark.launch
@each_release
def test_a_checkpoint_is_evaluated(work):
    words = ["hw=cpu", "train.precision=fp32", "algo=sft", "model.path=model", "data=file", "data.eval=held_out.jsonl"]
    result = runs.command("evaluate", *words, "eval.checkpoint=epochs/checkpoints/step-2", "output_dir=new", cwd=work)
    assert result.returncode == 0, result.stderr
    assert not stored.missing_files(work / "new", "evaluate")
    (scores,) = runs.metrics(work / "new/evaluate")
    assert scores["eval/loss"] == pytest.approx(runs.metrics(work / "epochs")[2]["eval/loss"], abs=stored.TOLERANCE)


@pytest.mark.launch
@each_release
def test_a_queued_job_runs(work):
    """As Slurm would run it: a copy of the script, in the run's folder, with an srun that starts one task."""
    run, script = work / "queued", shutil.copy(work / "queued/job.sbatch", work / "slurm_script")
    srun = 'while [[ $1 == -* ]]; do shift; done; SLURM_PROCID=0 exec "$@"'
    path = stored.with_programs(work / "bin", srun=srun, squeue="", scontrol="")
    job = {"SLURM_JOB_ID": (run / "logs/slurm.id").read_text(), "SLURM_JOB_NUM_NODES": "1", "PATH": path}
    with (run / "logs/slurm.log").open("a") as log:
        status = subprocess.call(["bash", script], cwd=run, env=os.environ | job, stdout=log, stderr=log, timeout=900)
    assert status == 0, (run / "logs/slurm.log").read_text()
    stored.assert_ends_as_released(run, "queued")
    assert not stored.missing_files(run, "run")
    assert runs.summary(run).keys() >= set(PROMISED["fields"]["summary.json"])


@pytest.mark.launch
@each_release
def test_a_sweep_finds_each_of_its_jobs(work):
    """The jobs themselves are among the stopped runs above."""
    for name in ("ranking.csv", "report.html"):
        (work / "sweep" / name).unlink()
    words = json.loads((work / "commands.json").read_text())["sweep"]
    result = runs.command(*words, "launcher._target_=launcher.py:Pretend", cwd=work)
    assert result.returncode == 0, result.stderr
    assert f"dr_grpo would run in {work}/sweep/0\n" in result.stdout
    assert f"rloo would run in {work}/sweep/1\n" in result.stdout
    assert not stored.missing_files(work / "sweep", "sweep")
    assert len(list(csv.DictReader((work / "sweep/ranking.csv").read_text().splitlines()))) == 2

    reordered = [word.replace("dr_grpo,rloo", "rloo,dr_grpo") for word in words]
    refusal = runs.command(*reordered, "launcher._target_=launcher.py:Pretend", cwd=work)
    assert refusal.returncode == PROMISED["exit statuses"]["mistake"]
    assert "algo=dr_grpo" in refusal.stderr


@pytest.mark.launch
@each_release
def test_a_study_gains_trials(work):
    def values():
        with closing(sqlite3.connect(work / "study.db")) as study:
            return study.execute(
                "SELECT value FROM trial_values JOIN trials USING (trial_id) ORDER BY number"
            ).fetchall()

    before = values()
    words = json.loads((work / "commands.json").read_text())["study"]
    result = runs.command(*words, "output_dir=more", cwd=work)
    assert result.returncode == 0, result.stderr
    assert (len(before), len(values())) == (2, 4)
    assert values()[:2] == before


def test_each_promised_metric_and_algorithm_is_in_a_run_above(tmp_path):
    names, algorithms = set(), set()
    for release in stored.RELEASES:
        stored.unpack(release, tmp_path / release)
    for release, name in EXPECTED:
        run = json.loads((tmp_path / release / "expected" / name / "run.json").read_text())
        names.update(*run["metrics"])
    for release, name in STOPPED:
        algorithms.add(runs.config(tmp_path / release / name)["algo"]["name"])
    patterns = [*PROMISED["metrics"]["computed"], *PROMISED["metrics"]["measured"]]
    assert [pattern for pattern in patterns if not fnmatch.filter(names, pattern)] == []
    assert algorithms == set(PROMISED["groups"]["algo"])
