"""Format 2: every rank writes its own part, while training goes on."""

import shutil
import threading
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors import safe_open

from tests.support import runs, tiny
from trainers.algorithms.supervised import Supervised
from trainers.checkpoint import tensor_files
from trainers.checkpoint.tensor_files import TensorReader
from trainers.config.errors import ConfigError, Diverged
from trainers.engines.parallel_engine import ParallelEngine
from trainers.engines.state import Placement, StatePart
from trainers.planning import host_memory
from trainers.run.run_files import saved_steps
from trainers.step import StepRunner

EACH_STEP = ["checkpoint.every=1", "checkpoint.keep=9"]
ENGINES = {
    "ddp": ["engine=ddp"],
    "zero2": ["engine=zero2"],
    "zero3": ["engine=zero3"],
    "mesh": ["engine=mesh"],
    "tp": ["engine=mesh", "engine.tp=2"],
}
UNSHARED = ["engine=mesh", "algo._target_=tests.support.saving.WithoutSharedFolder"]


def state_of(run, step):
    read = TensorReader(run / f"checkpoints/step-{step}/actor")
    return {name: read(name) for name, _ in tiny.model().named_parameters()}


@pytest.fixture(scope="module")
def alone(sft, tmp_path_factory):
    return runs.here(tmp_path_factory.mktemp("alone"), *sft, *EACH_STEP)


@pytest.fixture(scope="module")
def on_four(sft, tmp_path_factory):
    """Each engine saves its first step. The next in turn goes on from a copy of that, in the same launch."""
    root = tmp_path_factory.mktemp("saving")
    words = [*sft, *EACH_STEP]
    planned = {(root / name, 1): [*words, *engine] for name, engine in ENGINES.items()}
    for first, second in zip(ENGINES, [*list(ENGINES)[1:], "ddp"], strict=True):
        planned[root / f"from {first}", 1] = [*words, *ENGINES[first], "train.steps=1"]
        planned[root / f"from {first}", 2] = [*words, *ENGINES[second]]
    planned[root / "unshared", 1] = [*words, *UNSHARED, "train.steps=2"]
    planned[root / "unshared", 2] = [*words, *UNSHARED]
    runs.on_ranks(4, planned)
    return root


@pytest.mark.launch
@pytest.mark.parametrize("engine", ENGINES)
def test_the_ranks_write_every_value_once_and_each_about_a_quarter(engine, on_four, alone):
    for step in (1, 2, 3):  # All but the last are written in the background.
        torch.testing.assert_close(state_of(on_four / engine, step), state_of(alone, step), atol=5e-5, rtol=0)
    elements = Counter()
    for path in (on_four / engine).glob("checkpoints/step-1/actor/[ew]*.safetensors"):
        file = safe_open(path, "pt")
        rank = int(path.stem.rpartition("-")[2]) % 4
        elements[rank] += sum(file.get_tensor(name).numel() for name in file.keys())  # noqa: SIM118
    assert elements.total() == 3 * sum(parameter.numel() for parameter in tiny.model().parameters())
    assert [elements[rank] / elements.total() for rank in range(4)] == pytest.approx([0.25] * 4, abs=0.04)


@pytest.mark.launch
@pytest.mark.parametrize("engine", ENGINES)
def test_another_engine_goes_on_from_the_parts(engine, on_four, alone):
    runs.assert_same(on_four / f"from {engine}", alone)


@pytest.mark.launch
def test_without_a_shared_folder_the_first_rank_writes_and_reads_for_all(on_four, alone):
    runs.assert_same(on_four / "unshared", alone)
    assert {path.stem[-2:] for path in (on_four / "unshared").glob("checkpoints/*/actor/*")} == {"-0"}


@pytest.mark.launch
def test_damage_to_one_rank_s_part_is_found_by_whichever_rank_checks_it(on_four, alone, sft, tmp_path):
    planned = {}
    for rank in (1, 2):
        folder = shutil.copytree(on_four / "mesh", tmp_path / str(rank), ignore=shutil.ignore_patterns("final"))
        with (folder / f"checkpoints/step-3/actor/exp_avg-{rank}.safetensors").open("ab") as file:
            file.write(b"0")
        planned[folder] = [*sft, *EACH_STEP, "engine=mesh"]
    full = tmp_path / "full"
    planned[full] = [*sft, *EACH_STEP, "train.steps=2", "algo._target_=tests.support.saving.FullOnLaterRanks"]
    runs.on_ranks(2, planned)

    for rank in (1, 2):
        assert f"exp_avg-{rank}.safetensors has changed" in (tmp_path / f"{rank}/log-0.txt").read_text()
        runs.assert_same(tmp_path / str(rank), alone)
    for rank in (0, 1):
        assert "No space left on device). That of step 1 is whole." in (full / f"error-{rank}.txt").read_text()
    assert [path.name for path in (full / "checkpoints").iterdir()] == ["step-1"]


def test_training_goes_on_while_a_checkpoint_is_written_and_changes_nothing_in_it(sft, alone, tmp_path, monkeypatch):
    has_trained_on = threading.Event()
    save_file, batches, trial = tensor_files.save_file, Supervised.batches, ParallelEngine.trial
    trials = []

    def slow_disk(*arguments):
        assert has_trained_on.wait(60)
        save_file(*arguments)

    def noting_steps(self, engine, step):
        yield from batches(self, engine, step)
        if step == 3:
            assert saved_steps(tmp_path) == [] and trials == []
            has_trained_on.set()

    monkeypatch.setattr(tensor_files, "save_file", slow_disk)
    monkeypatch.setattr(Supervised, "batches", noting_steps)
    monkeypatch.setattr(ParallelEngine, "trial", lambda *arguments: trials.append(1) or trial(*arguments))
    runs.here(tmp_path, *sft, "checkpoint.every=2")
    torch.testing.assert_close(state_of(tmp_path, 2), state_of(alone, 2), atol=0, rtol=0)


def test_a_checkpoint_is_in_place_before_the_next_step_ends_and_the_older_one_until_then(sft, tmp_path, monkeypatch):
    batches = Supervised.batches

    def killed_in_step_3(self, engine, step):
        deadline = time.monotonic() + 60
        while step == 3 and 2 not in saved_steps(tmp_path) and time.monotonic() < deadline:
            time.sleep(0.01)
        if step == 3:
            raise KeyboardInterrupt
        return batches(self, engine, step)

    monkeypatch.setattr(Supervised, "batches", killed_in_step_3)
    with pytest.raises(KeyboardInterrupt):
        runs.here(tmp_path, *sft, "checkpoint.every=1", "checkpoint.keep=1")
    assert saved_steps(tmp_path) == [1, 2]


def stopped_after_step_4(folder, words, monkeypatch, error, ruins=False):
    """End a run in its fifth step, when the checkpoint of the fourth is in place and has not been judged."""
    run = StepRunner.run

    def failing(self, step, total_steps):
        deadline = time.monotonic() + 60
        while step == 5 and 4 not in saved_steps(folder) and time.monotonic() < deadline:
            time.sleep(0.01)
        if step == 5:
            raise error
        metrics = run(self, step, total_steps)
        if step == 4 and ruins:
            for _, weight in self._engine.weights("actor"):
                weight.fill_(float("nan"))
        return metrics

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(StepRunner, "run", failing)
        runs.here(folder, *words)


@pytest.mark.parametrize(
    ("error", "every", "steps"), [(KeyboardInterrupt, 1, 12), (ValueError, 2, 12), (KeyboardInterrupt, 1, 5)]
)
def test_ruined_weights_that_were_saved_untried_push_out_no_good_ones(error, every, steps, sft, tmp_path, monkeypatch):
    words = [*sft, f"checkpoint.every={every}", "checkpoint.keep=1", f"train.steps={steps}"]
    run = tmp_path / "run"
    stopped_after_step_4(run, words, monkeypatch, error, ruins=True)
    with pytest.raises(Diverged, match=f"last good checkpoint is {run}/checkpoints/step-{4 - every},"):
        runs.here(run, *words)
    assert saved_steps(run) == [4 - every] and (run / "checkpoints/untried-step-4").exists()
    runs.assert_same(runs.here(run, *words), runs.here(tmp_path / "whole", *words), tolerance=0)


def test_a_resume_from_an_untried_checkpoint_needs_no_more_disk(sft, tmp_path, monkeypatch):
    words = [*sft, "checkpoint.every=2", "checkpoint.keep=1", "train.steps=6"]
    stopped_after_step_4(tmp_path, words, monkeypatch, KeyboardInterrupt)
    assert saved_steps(tmp_path) == [2, 4]

    at_saves = []
    write_parts = tensor_files.write_parts
    monkeypatch.setattr(
        tensor_files, "write_parts", lambda *all: at_saves.append(saved_steps(tmp_path)) or write_parts(*all)
    )
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    runs.here(tmp_path, *words)
    assert at_saves == [[4]] and not list(tmp_path.rglob("untried"))


def test_what_a_kill_has_left_does_not_count_against_the_disk(sft, tmp_path, monkeypatch):
    runs.here(tmp_path, *sft)
    leftover = tmp_path / "checkpoints/.step-4.partial"
    leftover.mkdir()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0 if leftover.exists() else 10**9))
    assert runs.summary(runs.here(tmp_path, *sft, "train.steps=5"))["steps"] == 5


def test_every_nth_step_is_saved_and_stays(sft, tmp_path):
    runs.here(tmp_path, *sft, "train.steps=9", "checkpoint.every=2", "checkpoint.keep=2", "checkpoint.keep_every=3")
    assert saved_steps(tmp_path) == [3, 6, 8, 9]


def test_a_host_without_room_for_the_copy_writes_before_it_goes_on(sft, alone, tmp_path, monkeypatch):
    threads = set()
    save_file = tensor_files.save_file
    monkeypatch.setattr(
        tensor_files, "save_file", lambda *all: threads.add(threading.current_thread()) or save_file(*all)
    )
    monkeypatch.setattr(tensor_files, "FILE_BYTES", 20_000)
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 100_000)
    runs.here(tmp_path, *sft, *EACH_STEP)
    assert threads == {threading.main_thread()}
    torch.testing.assert_close(state_of(tmp_path, 1), state_of(alone, 1), atol=0, rtol=0)


def test_the_plan_gives_the_size_and_a_small_disk_is_reported_first(sft, alone, tmp_path, monkeypatch, capsys, caplog):
    size = 12 * sum(parameter.numel() for parameter in tiny.model().parameters())
    written = sum(path.stat().st_size for path in alone.glob("checkpoints/step-1/actor/*"))
    assert written == pytest.approx(size, rel=0.06)

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1.2 * size))
    with pytest.raises(ConfigError, match=rf"A checkpoint takes {size / 1e6:.3g} MB .* Make room"):
        runs.here(tmp_path, *sft)
    assert not (tmp_path / "metrics.jsonl").exists()

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * size))
    runs.here(tmp_path / "one", *sft, "checkpoint.every_minutes=null")
    assert f"about {size / 1e6:.3g} MB each" in capsys.readouterr().out and "free" not in caplog.text
    runs.here(tmp_path / "several", *sft, "checkpoint.every=1")
    assert "for 3 checkpoints at once" in caplog.text


@pytest.mark.parametrize("seed", range(20))
def test_any_shard_can_be_read_from_any_other_cut(seed, tmp_path):
    rng = np.random.default_rng(seed)
    whole = torch.randn(*rng.integers(1, 7, size=rng.integers(1, 4)).tolist())

    def cut():
        pieces, dimension = int(rng.integers(1, 5)), int(rng.integers(-1, whole.ndim))
        if dimension < 0:
            return [lambda tensor, i=i: tensor.flatten().tensor_split(pieces)[i] for i in range(pieces)]
        return [lambda tensor, i=i: tensor.tensor_split(pieces, dimension)[i] for i in range(pieces)]

    for rank, piece in enumerate(cut()):
        part = StatePart("weight", "w", piece(whole).clone(), Placement.of(whole.shape, piece))
        tensor_files.write_parts(tmp_path, [part], iter([rank]), lambda: None)
    read = TensorReader(tmp_path)
    assert torch.equal(read("w")["weight"], whole)
    for piece in cut():
        found = read("w", lambda _, piece=piece: Placement.of(whole.shape, piece))["weight"]
        assert torch.equal(piece(found), piece(whole))
