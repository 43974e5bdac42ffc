"""A later stage of pretraining keeps the weights, the optimizer's state and each source's place."""

import shutil

import pytest
from transformers import AutoConfig

from tests.support import corpora, runs, tiny
from trainers.commands import preview
from trainers.config.errors import ConfigError
from trainers.run import checkpoint_record


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    for seed, name in enumerate(["web", "code"]):
        corpora.write(folder / name, corpora.random_documents(seed))
    return folder


@pytest.fixture(scope="module")
def words(common, root):
    return [*corpora.keys(common, root / "web"), "data.eval=null", "train.steps=2"]


@pytest.fixture(scope="module")
def first(words, root):
    return runs.here(root / "first", *words)


def test_a_stage_that_changes_nothing_goes_on_as_the_run_would(words, first, root, tmp_path, capsys):
    for suffix in ("bin", "idx"):  # A source is known by its tokens, and so may move.
        shutil.copy(root / f"web.{suffix}", tmp_path / f"moved.{suffix}")
    keys = [*words, f"train.stage_from={first}/checkpoints/step-2", f"data.train={tmp_path}/moved"]
    stage, whole = runs.here(tmp_path / "stage", *keys), runs.here(tmp_path / "whole", *words, "train.steps=4")
    assert all(value.equal(runs.weights(whole)[name]) for name, value in runs.weights(stage).items())
    assert runs.metrics(stage)[-1]["tokens_seen"] == runs.metrics(whole)[-1]["tokens_seen"]

    def previewed(*more):
        capsys.readouterr()
        runs.call(preview, tmp_path / "preview", *more)
        return [line for line in capsys.readouterr().out.splitlines() if line.endswith("⟧")]

    assert previewed(*keys) == previewed(*words, "preview_rows=9")[6:]


def test_a_stage_resumes_exactly_once_the_earlier_run_is_gone(words, first, root, tmp_path):
    earlier = shutil.copytree(first, tmp_path / "earlier")
    changes = [f"data.train=[1,{root}/code,2,{root}/web]", "data.max_length=20", "train.batch_size=2"]
    changes += ["model.config.max_position_embeddings=4096", "train.steps=5", "checkpoint.every=2", "checkpoint.keep=9"]
    keys = [*words, f"train.stage_from={earlier}", *changes]
    whole = runs.here(tmp_path / "whole", *keys)
    shutil.rmtree(earlier)
    broken = shutil.copytree(whole, tmp_path / "broken", ignore=shutil.ignore_patterns("step-4", "step-5", "final"))
    runs.assert_same(runs.here(broken, *keys), whole, tolerance=0)
    assert AutoConfig.from_pretrained(whole / "final").max_position_embeddings == 4096
    with pytest.raises(ConfigError, match=r"holds a different run: data\.train was"):
        runs.here(broken, *keys, f"data.train={root}/code")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("optim=muon", "another model or optimizer: optim.name was 'adamw'"),
        ("model.config.rms_norm_eps=0.5", "another model or optimizer: model.config.rms_norm_eps"),
        ("model.path={other}", "another model or optimizer: model.path was"),
        ("model.tokenizer={other}", "another model or optimizer: its tokenizer size was 24"),
        ("data.split=1,1", "Give that stage's data.split"),
        ("train.stage_from={other}", "is no checkpoint"),
    ],
)
def test_a_stage_that_does_not_fit_is_refused(change, message, words, first, tmp_path):
    other = tiny.save(tmp_path / "other", seed=1)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["z"])
    tokenizer.save_pretrained(other)
    with pytest.raises(ConfigError, match=message):
        runs.here(tmp_path / "run", *words, f"train.stage_from={first}", change.format(other=other))


def test_a_dry_run_compares_too(words, first):
    assert runs.previewed(*words, f"train.stage_from={first}")
    with pytest.raises(ConfigError, match="another model or optimizer"):
        runs.previewed(*words, f"train.stage_from={first}", "optim=muon")


def test_learned_positions_cannot_grow(words, tmp_path):
    words = [*words, f"model.path={tiny.save(tmp_path / 'gpt2', 'gpt2')}", "train.steps=1"]
    longer = [f"train.stage_from={runs.here(tmp_path / 'first', *words)}", "model.config.max_position_embeddings=4096"]
    with pytest.raises(ConfigError, match="takes rotary positions"):
        runs.here(tmp_path / "stage", *words, *longer)


def test_a_stage_needs_a_folder_of_its_own_and_a_checkpoint_that_can_serve(words, first, adapter, tmp_path):
    earlier = shutil.copytree(first, tmp_path / "earlier")
    keys = [*words, f"train.stage_from={earlier}"]
    with pytest.raises(ConfigError, match=r"train\.stage_from was None.*another output_dir"):
        runs.here(earlier, *keys)
    with pytest.raises(ConfigError, match="is of algo=sft"):
        runs.here(tmp_path / "run", *words, f"train.stage_from={adapter.parent}")

    checkpoint = earlier / "checkpoints/step-2"
    checkpoint_record.write(checkpoint, checkpoint_record.read(checkpoint) | {"algorithm": {"counts": [6]}})
    with pytest.raises(ConfigError, match="Resume that run for one step"):
        runs.here(tmp_path / "run", *keys)
    (checkpoint / "actor/weight-0.safetensors").write_bytes(b"")
    with pytest.raises(ConfigError, match="is damaged"):
        runs.here(tmp_path / "run", *keys)
