"""launcher=local and external, dry runs, and the commands beside `train`."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from launchers import shell
from launchers.node import torchrun
from launchers.protocol import wire
from tests.support import runs, warm
from tests.support.witness import ODD
from trainers.run.handoff import Mailbox


@pytest.mark.launch
def test_external_joins_a_platforms_workers_in_one_folder(small, witness, one_process):
    words = [*small, "hw=cpu", "launcher=external", *(word for word in witness.words if "output_dir" not in word)]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={runs.free_port()}", "--no-python"]
    late = ["bash", "-c", 'sleep $((2 - 2 * RANK)); exec "$@"', "late"]
    env = witness.env | {"OMP_NUM_THREADS": "1"}
    witness.check(runs.command(*words, cwd=witness.cwd, env=env, under=[sys.executable, *torchrun, *late]), ranks=2)
    (folder,) = (witness.cwd / "outputs").iterdir()
    runs.assert_same(folder, one_process)


@pytest.mark.launch
def test_a_lone_worker_is_started_without_torchrun(sft, tmp_path):
    words = [*sft, "hw=cpu", "engine=mesh"]
    assert runs.previewed(*words)["Command on each node"] == f"{sys.executable} -m trainers.worker <job>"
    result = runs.command(*words, "output_dir=run", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert not list(tmp_path.glob("run/logs/torchrun*"))
    runs.assert_same(tmp_path / "run", runs.here(tmp_path / "here", *sft))


@pytest.mark.launch
def test_torchrun_leaves_no_folder_behind(tmp_path):
    (tmp_path / "tmp").mkdir()
    result = runs.command("doctor", "hw=cpu2", cwd=tmp_path, env=warm.COLD | {"TMPDIR": str(tmp_path / "tmp")})
    assert result.returncode == 0, result.stderr
    assert not list(tmp_path.glob("tmp/torchelastic*"))


@pytest.mark.launch
def test_external_joins_two_nodes_whose_own_names_are_loopback_addresses(cluster, tmp_path):
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "node1", "MASTER_PORT": "29400"}
    pods = [
        runs.start(
            "doctor",
            "hw=cpu",
            "launcher=external",
            f"seed={rank}",  # which would stop a run
            cwd=tmp_path,
            env=env | {"RANK": str(rank)},
            under=cluster.enter(node, tmp_path),
        )
        for rank, node in enumerate(["node1", "node2"])
    ]
    try:
        (shown, errors), _ = (pod.communicate(timeout=180) for pod in pods)
    finally:
        for pod in pods:
            pod.kill()
    assert [pod.returncode for pod in pods] == [0, 0] and "All-reduce over 2 ranks" in shown, errors


@pytest.mark.launch
@pytest.mark.parametrize(
    ("rate", "row", "message"),
    [
        ("0.5", "a", "optim.lr is 0.5 on rank 1, and 0.25 on rank 0."),
        ("0.25", "b", "data.train=rows.jsonl differs between the nodes of ranks 0 and 1."),
        ("0.25", None, "data.train=rows.jsonl is missing on the node of rank 1."),
    ],
    ids=["key", "content", "missing"],
)
def test_external_ranks_that_were_given_different_runs_all_stop(rate, row, message, small, tmp_path):
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(runs.free_port())}

    def pod(rank, rate, row):
        (disk := tmp_path / str(rank)).mkdir()
        if row:
            (disk / "rows.jsonl").write_text(json.dumps({"prompt": row}))
        words = [*small, "hw=cpu", "launcher=external", "data.train=rows.jsonl", f"optim.lr={rate}"]
        return runs.command(*words, f"hw.env.POD={rank}", cwd=disk, env=env | {"RANK": str(rank)})

    with ThreadPoolExecutor() as pool:
        for result in pool.map(pod, (0, 1), ("0.25", rate), ("a", row)):
            assert message in runs.mistake(result)
    assert not list(tmp_path.glob("0/outputs/*"))


@pytest.mark.launch
@pytest.mark.parametrize(
    ("words", "env", "message"),
    [
        (["launcher=external"], {}, "RANK is not set"),
        ([], {"TORCHELASTIC_RUN_ID": "x"}, "Add launcher=external"),
        (["hw=ascend8"], {}, "ascend-toolkit/set_env.sh or /usr/local/Ascend/cann/set_env.sh is missing"),
    ],
    ids=["external alone", "torchrun alone", "vendor script"],
)
def test_a_wrong_start_is_named(words, env, message, tmp_path):
    assert message in runs.mistake(runs.command(*words, cwd=tmp_path, env=env))
    assert not list(tmp_path.iterdir())


@pytest.mark.launch
def test_a_dry_run_needs_nothing_and_starts_nothing(tmp_path):
    words = ["-m", "launcher=local,ssh,slurm,external", "launcher.hosts=[a,b]", "hw=ascend16", "model.path=./absent"]
    result = runs.command(*words, "hw.env.HF_TOKEN=hf_secret", "dry_run=true", cwd=tmp_path, env={"PATH": "/absent"})
    assert (result.returncode, result.stderr) == (0, "") and not list(tmp_path.glob("outputs/*"))
    assert result.stdout.count("export TASK_QUEUE_ENABLE=2") == 4 and "hf_secret" not in result.stdout
    assert result.stdout.count("-m trainers.distributed.torchrun") == 3 and "--nproc-per-node=16" in result.stdout
    assert "#SBATCH --gres=npu:16" in result.stdout and "-- b bash -s" in result.stdout


@pytest.mark.launch
def test_prepare_runs_on_a_node_without_the_hardware(sft, tmp_path):
    words = ["prepare", *sft, "hw=ascend16", "launcher=slurm"]
    result = runs.command(*words, cwd=tmp_path, env={"TRAINERS_CACHE": str(tmp_path / "cache")})
    assert result.returncode == 0 and "10 rows" in result.stdout, result.stderr
    assert list(tmp_path.glob("cache/tokens/*")) and not list(tmp_path.glob("outputs/*"))


@pytest.mark.parametrize("text", [ODD, "", "~", "a\r\x1b\udcff", "plain"])
def test_a_quoted_word_is_one_line_and_arrives_whole(text):
    word = shell.quote(text)
    result = subprocess.run(["bash", "-c", f"printf %s {word}"], capture_output=True, check=True)
    assert result.stdout.decode(errors="surrogateescape") == text and word.isprintable()


def test_long_messages_of_two_nodes_survive_being_interleaved_with_noise():
    messages = [{"kind": "log", "text": f"{node} | \n" * 1000} for node in range(2)]
    pairs = zip(*(wire.frames(node, message) for node, message in enumerate(messages)), strict=True)
    lines = [frame.decode() for pair in pairs for frame in pair]
    decoder = wire.Decoder()
    found = list(filter(None, map(decoder.feed, ["a banner\n", "no line break" + lines[0], *lines[1:]])))
    assert found == list(enumerate(messages)) and decoder.noise == ["a banner", "no line break"]
    assert max(map(len, lines)) < 1024


def test_a_stop_does_not_wait_for_a_torchrun_whose_workers_have_all_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(torchrun, "ABORT_SECONDS", 0.1)
    script = """bash -c 'trap "rm $0/worker-0-$$; exit" TERM; touch $0/worker-0-$$; while sleep 0.05; do :; done' "$0"
    exec sleep 600"""
    mailbox = Mailbox(tmp_path)
    workers = torchrun.Workers(["bash", "-c", script], os.environ, mailbox, tmp_path / "log")
    while not mailbox.registered_workers():
        time.sleep(0.01)
    workers.stop(grace=600)
    deadline = time.monotonic() + 60
    while not workers.have_ended:
        assert not workers.poll() and time.monotonic() < deadline
        time.sleep(0.01)
