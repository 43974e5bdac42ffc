"""What a sweep ranks its jobs by, and what it refuses before any starts. No job here trains."""

import copy
import csv
import functools
import json
import shutil

import pytest
import yaml

from launchers.sweep import comparison, sweep_folder
from tests.support import inline, runs
from trainers.config import objective
from trainers.config.errors import ConfigError

MIX = ["reward=mix", "reward.parts.math.weight=1", "reward.parts.format.function=my.py:f"]
FILES = ["data=file", "data.train=a.jsonl", "data.eval=b.jsonl"]
SEARCH = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "hydra.sweeper.n_jobs=1", "hydra.sweeper.sampler.seed=0"]


@pytest.fixture
def sweep(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda *words: inline.command(monkeypatch, capsys, "-m", "hw=cpu", inline.PRETEND, "output_dir=all", *words)


def ranks(folder):
    """Each row's rank and job."""
    with (folder / "all" / "ranking.csv").open() as file:
        return [(row["rank"], int(row["job"])) for row in csv.DictReader(file)]


def test_perplexity_is_minimized_and_jobs_without_a_figure_come_last(sweep, tmp_path):
    assert sweep("algo=sft", "seed=13,7,304,225", "sweep.metric=eval/perplexity").endswith("failed: 0. See above.\n")
    assert ranks(tmp_path) == [("1", 3), ("2", 2), ("-", 0), ("-", 1)]


def test_each_metric_has_its_direction_or_needs_a_goal(sweep, tmp_path):
    config = runs.job(*MIX, "reward.parts.format.weight=-1").config
    for name in ("loss", "eval/perplexity", "timing/all", "memory/peak_gib", "reward/failures", "eval/parts/format"):
        assert objective.goal(config, name) == "minimize"
    for name in ("eval/pass@4", "eval/accuracy", "sampling/score", "e2e_tps", "eval/parts/math"):
        assert objective.goal(config, name) == "maximize"
    for name in ("grad_norm", "actor/entropy", "eval/lossless", "eval/mse"):
        with pytest.raises(ConfigError, match=r"Add sweep\.goal"):
            objective.goal(config, name)
    for words in ([], SEARCH):
        assert sweep(*words, "sweep.metric=eval/own").startswith("error: sweep.metric=eval/own has no known")
    assert not list(tmp_path.iterdir())
    sweep("seed=1,2", "sweep.metric=eval/own", "sweep.goal=minimize")
    assert ranks(tmp_path) == [("1", 0), ("2", 1)]


def test_swept_weights_are_ranked_by_the_part_that_they_leave_alone(sweep, tmp_path):
    assert "Ranked by eval/parts/math." in sweep(*MIX, "reward.parts.format.weight=2,0.2")
    assert ranks(tmp_path) == [("1", 1), ("2", 0)]
    printed = sweep(*MIX, "reward.parts.format.weight=2,0.2", "sweep.metric=eval/reward")
    assert "Not ranked. The jobs differ in reward.parts.format.weight" in printed
    assert ranks(tmp_path) == [("-", 0), ("-", 1)]


def test_a_search_over_weights_goes_by_that_part_too(sweep, tmp_path):
    sweep(*SEARCH, *MIX, "reward.parts.format.weight=interval(0.1,4)")
    settings = json.loads((tmp_path / "all" / "jobs.json").read_text()).values()
    lightest = min(float(text.partition("=")[2]) for text in settings)
    best = yaml.safe_load((tmp_path / "all" / "optimization_results.yaml").read_text())
    assert best["best_value"] == 1 / (1 + lightest)


def test_a_search_with_nothing_to_go_by_is_refused_before_its_first_job(sweep, tmp_path):
    printed = sweep(*SEARCH, "reward=python", "reward.function=choice('a.py:f','b.py:f')")
    assert printed.splitlines()[-1].startswith("error: The search has nothing to go by. The jobs differ in reward.func")
    assert not list(tmp_path.iterdir())


def test_a_stored_study_takes_no_trial_under_another_reward(sweep):
    study = [*SEARCH, "hydra.sweeper.n_trials=1", "hydra.sweeper.storage=sqlite:///s.db", "hydra.sweeper.study_name=s"]
    words = [*study, "reward=python", "seed=choice(1)"]
    assert "finished" in sweep(*words, "reward.function=a.py:f")
    assert "finished" in sweep(*words, "reward.function=a.py:f", "output_dir=more")
    assert "has trials with another reward.function" in sweep(*words, "reward.function=b.py:f", "output_dir=other")


def test_the_terms_that_the_release_stored_in_a_study_are_still_the_same():
    stored = {"sweep.metric": "eval/loss", "sweep.goal": "minimize", "algo.kind": "sft", "data.source": "file"}
    stored |= {"data.eval": "b.jsonl", "data.eval_dataset": {}, "data.answer_key": "answer"}
    stored |= dict.fromkeys(["data.repo", "data.subset", "eval.max_rows"])
    assert comparison.upgraded(stored) == comparison.meaning(composed("algo=sft", *FILES), "eval/loss")


@functools.cache
def composed(*words):
    return runs.job(*words).config


@pytest.mark.parametrize(
    ("words", "changes", "cause"),
    [
        ([], {"reward.name": "python"}, "reward.name"),
        ([], {"data.eval": "train"}, "data.eval"),
        ([], {"eval.max_rows": 3}, "eval.max_rows"),
        ([], {"eval.samples": 4}, "the temperature of evaluation"),
        ([], {"rollout.temperature": 0.5, "reward.timeout_seconds": 5}, None),
        ([*MIX, "data.eval=null"], {"reward.parts": {"math": {"weight": 2}}}, "reward.parts.math.weight"),
        (["algo=sft", *FILES, "data.eval=split", "data.split=9,1"], {"data.train": "c.jsonl"}, "data.train"),
        (["algo=sft", *FILES], {"data.max_length": 8}, "data.max_length"),
        (["algo=sft", *FILES], {"data.train": "c.jsonl", "optim.lr": 1}, None),
        (["sweep.metric=eval/reward"], {"eval.temperature": 1}, None),
        (["sweep.metric=e2e_tps"], {"data.eval": "train"}, None),
    ],
)
def test_jobs_are_ranked_only_where_the_figure_means_the_same(words, changes, cause):
    other = copy.deepcopy(composed(*words))
    for key, value in changes.items():
        block, name = key.split(".")
        setattr(getattr(other, block), name, value)
    chosen = comparison.choose([composed(*words), other], have_run=True)
    assert f"differ in {cause}" in chosen.obstacle if cause else not chosen.obstacle


def test_jobs_of_other_algorithms_rates_and_seeds_are_ranked():
    configs = [composed(), composed("algo=ppo", "optim.lr=1e-3", "seed=1", "model=qwen3_8b")]
    assert comparison.choose(configs, have_run=True) == comparison.Objective("eval/reward", "maximize")


def test_losses_are_compared_across_models_that_share_a_vocabulary(model_folder, tmp_path):
    same, other = (shutil.copytree(model_folder, tmp_path / name) for name in ("same", "other"))
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["a longer token"] = 999
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    first, *configs = (runs.job("algo=sft", f"model.path={path}").config for path in (model_folder, same, other))
    assert not comparison.choose([first, configs[0]], have_run=False).obstacle
    assert "their tokenizers" in comparison.choose([first, configs[1]], have_run=False).obstacle


@pytest.mark.parametrize("names", [["ranking.csv"], ["report.html"], ["config.yaml", "summary.json"]], ids=" ".join)
def test_a_folder_with_a_report_or_a_run_is_not_a_sweeps(names, tmp_path):
    for name in names:
        (tmp_path / name).touch()
    with pytest.raises(ConfigError, match="Choose another output_dir"):
        sweep_folder.require_own(tmp_path)


@pytest.mark.parametrize("names", [["jobs.json"], ["0/config.yaml", "0/summary.json"]], ids=" ".join)
def test_a_sweep_refuses_to_write_over_what_is_not_its_own(names, sweep, tmp_path):
    paths = [tmp_path / "all" / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"0": "mine"}')
    assert "Choose another output_dir" in sweep("seed=1")
    assert {path: path.read_text() for path in tmp_path.rglob("*.*")} == dict.fromkeys(paths, '{"0": "mine"}')


def test_a_users_other_files_stay_and_the_terminal_gets_no_escape(sweep, tmp_path):
    (tmp_path / "all").mkdir()
    (tmp_path / "all" / "multirun.yaml").write_text("mine")
    swept = "hw.env.PLAIN=choice('at-home\x1b[2J','a&b')"
    for printed in (sweep(swept, "dry_run=true"), sweep(swept), sweep("data.eval=\x1b[2J")):
        assert "\x1b" not in printed and r"\x1b[2J" in printed
    assert r"at-home\x1b[2J" in (tmp_path / "all" / "ranking.csv").read_text()
    assert "at-home" not in (tmp_path / "all" / "report.html").read_text()
    assert (tmp_path / "all" / "multirun.yaml").read_text() == "mine"


@pytest.mark.parametrize(
    "words",
    [
        ["seed=range(100000000)"],
        ["seed=range(200)", "train.steps=range(1,200)"],
        ["hydra/sweeper=optuna", "seed=shuffle(range(100000000))"],
    ],
)
def test_a_sweep_of_too_many_jobs_is_refused_before_they_are_listed(words, sweep, tmp_path):
    assert "the limit is 10,000 jobs" in sweep(*words, "dry_run=true")
    assert not list(tmp_path.iterdir())
