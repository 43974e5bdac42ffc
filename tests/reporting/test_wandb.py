"""With the real client, offline."""

import json
import struct
import threading

import wandb
from wandb.proto.wandb_internal_pb2 import Record

from tests.support import runs
from trainers.reporting import wandb as sink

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
    return [(int(row["_step"]), float(row["loss"])) for row in rows]


def test_one_run_across_a_resume_with_a_table_of_samples(small, tmp_path):
    words = [*small, "logger=[wandb]", "wandb.project=p", "wandb.group=g", "wandb.samples_every=2"]
    runs.here(tmp_path, *words, "train.steps=2")
    threading.Event().wait(1)  # the client names its folders by the second
    runs.here(tmp_path, *words)
    first, second = logged(tmp_path, "run")
    assert first.run_id == second.run_id and (second.project, second.run_group) == ("p", "g")
    assert losses(tmp_path) == [(row["step"], row["loss"]) for row in runs.metrics(tmp_path)]
    (table,) = (json.loads(path.read_text()) for path in tmp_path.glob("wandb/*/files/media/table/samples_2_*"))
    assert table["columns"] == ["step", "prompt", "response", "score"]
    firsts = [[2, s["prompt"], s["response"], s["score"]] for s in runs.rollouts(tmp_path)[1][::4]]
    assert all(row in table["data"] for row in firsts)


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
