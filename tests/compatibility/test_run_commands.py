"""The commands that take a run's folder, on the folders that a release has written."""

import pytest

from tests.compatibility import stored
from tests.support import reopened, runs

each_release = pytest.mark.parametrize("release", stored.RELEASES)


@each_release
@pytest.mark.parametrize("name", ["custom", "lora", "lora_chat", "pretrain", "sweep/0"])
def test_a_stopped_run_is_forked_and_exported(work, name, monkeypatch):
    monkeypatch.chdir(work / "expected")
    reopened.here("export", work / name, "to=../before")
    fork = reopened.here("resume", work / name, "step=2", "output_dir=../fork")
    monkeypatch.chdir(work)
    stored.assert_ends_as_released(fork, name)
    reopened.assert_same_model(work / "before", fork / "final", but=[".safetensors", "training.json"])


@each_release
def test_a_stopped_run_is_evaluated_and_resumed(work):
    run = work / "epochs"
    (scores,) = runs.metrics(reopened.here("evaluate", run))
    assert scores["eval/loss"] == pytest.approx(runs.metrics(run)[2]["eval/loss"], abs=stored.TOLERANCE)
    stored.assert_ends_as_released(reopened.here("resume", run), "epochs")


@each_release
def test_a_job_that_never_left_the_queue_runs_here(work):
    stored.assert_ends_as_released(reopened.here("resume", "queued", "launcher=local"), "queued")


@each_release
@pytest.mark.parametrize("name", ["finished", "finished_epoch"])
def test_the_export_is_the_releases_final(work, name):
    reopened.here("export", name, "to=exported")
    # The release wrote no note, and its tokenizer's config says that it ran offline.
    reopened.assert_same_model(work / "exported", work / name / "final", but=["training.json", "tokenizer_config.json"])
