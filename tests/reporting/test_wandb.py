"""With the real client, offline."""

import json
import struct
import threading

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from launchers.job import in_sweep
from tests.support import runs
from trainers.reporting import wandb as sink
from trainers.reporting.base import Example

BLOCK, HEADER = 32768, 7


def records(path):
    """The file is a header and then blocks as in LevelDB's log, where a record may span several."""
    content, at, pending = path.read_bytes(), HEADER, b""
    while at < len(content):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
        _, length, kind = struct.unpack_from("<IHB", content, at)
        pending += content[at + HEADER : (at := at + HEADER + length)]
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def logged(folder, kind):
    paths = sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime)
    return [getattr(record, kind) for path in paths for record in records(path) if record.HasField(kind)]


def losses(folder):
    rows = [{".".join(i.nested_key) or i.key: i.value_json for i in row.item} for row in logged(folder, "history")]
    return [(int(row["step"]), float(row["loss"])) for row in rows]


@pytest.fixture(autouse=True)
def fresh_client():
    """The client reads its variables once."""
    yield
    wandb.teardown()


def test_one_run_across_a_resume_with_a_table_of_samples(small, tmp_path):
    words = [*small, "logger=[wandb]", "wandb.project=p", "wandb.group=g", "wandb.samples_every=2"]
    runs.here(tmp_path, *words, "train.steps=2")
    threading.Event().wait(1)  # the client names its folders by the second
    runs.here(tmp_path, *words)
    first, second = logged(tmp_path, "run")
    assert first.run_id == second.run_id and (second.project, second.run_group) == ("p", "g")
    assert second.resume
    assert losses(tmp_path) == [(row["step"], row["loss"]) for row in runs.metrics(tmp_path)]
    (table,) = (json.loads(path.read_text()) for path in tmp_path.glob("wandb/*/files/media/table/samples_2_*"))
    assert table["columns"] == ["step", "prompt", "response", "score"]
    firsts = [[2, s["prompt"], s["response"], s["score"]] for s in runs.rollouts(tmp_path)[1][::4]]
    assert all(row in table["data"] for row in firsts)


def opened(folder, *words):
    folder.mkdir(exist_ok=True)
    return sink.Wandb(runs.job("logger=[wandb]", *words).config, folder)


def test_steps_that_are_taken_again_are_kept_and_rows_stay_at_home(tmp_path):
    client = opened(tmp_path)
    for step, loss in [(1, 0.5), (2, 9.0), (2, 0.25)]:
        client.samples(step, [Example("a private prompt", "its response", 1.0)])
        client.step(step, {"loss": loss}, None)
    client.close("finished")
    assert losses(tmp_path) == [(1, 0.5), (2, 9.0), (2, 0.25)]
    assert [metric.step_metric for metric in logged(tmp_path, "metric") if metric.glob_name == "*"] == ["step"]
    assert not any(b"private prompt" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not list(tmp_path.rglob("*.table.json"))


def test_names_that_the_client_refuses_are_mended(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_PROJECT", "not/used")
    monkeypatch.setenv("WANDB_RUN_ID", "mine")
    opened(tmp_path, "wandb.project=team/project", f"wandb.tags=[short,{'t' * 65}]").close("finished")
    (run,) = logged(tmp_path, "run")
    assert (run.run_id, run.project, list(run.tags)) == ("mine", "team-project", ["short", "t" * 64])
    assert "for wandb.project" in caplog.text and "for wandb.tags" in caplog.text
    assert (tmp_path / "wandb" / "id").read_text() == "mine"


def test_variables_are_mended_and_a_sweeps_jobs_do_not_share_an_id(tmp_path, monkeypatch, caplog):
    for name, value in {"WANDB_PROJECT": "a:b", "WANDB_RUN_ID": "my/run", "WANDB_TAGS": f"a,,{'t' * 65}"}.items():
        monkeypatch.setenv(name, value)
    job = in_sweep(runs.job("logger=[wandb]", f"output_dir={tmp_path / '3'}"), 3)
    job.folder.mkdir()
    sink.Wandb(job.config, job.folder).close("finished")
    (run,) = logged(job.folder, "run")
    assert (run.run_id, run.project, list(run.tags)) == ("my-run-3", "a-b", ["a", "t" * 64])
    assert "for WANDB_RUN_ID" in caplog.text


def test_an_outage_is_logged_offline(sft, tmp_path, monkeypatch, caplog):
    real = wandb.init

    def init(**options):
        if options["mode"] == "online":
            raise wandb.errors.CommError("timed out")
        return real(**options)

    monkeypatch.setattr(wandb, "init", init)
    runs.here(tmp_path, *sft, "logger=[wandb]", "wandb.mode=online")
    assert "logged offline" in caplog.text and [step for step, _ in losses(tmp_path)] == [1, 2, 3]


def test_a_client_that_hangs_holds_up_no_step(sft, tmp_path, monkeypatch, caplog):
    is_over = threading.Event()
    monkeypatch.setattr(wandb, "init", lambda **_: is_over.wait() / 0)
    monkeypatch.setattr(sink, "CLOSE_SECONDS", 0.1)
    try:
        assert runs.summary(runs.here(tmp_path, *sft, "logger=[wandb]"))["status"] == "finished"
        assert "W&B has not taken all" in caplog.text
    finally:
        is_over.set()
