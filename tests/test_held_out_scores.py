"""Held-out scores by set and by column, with their standard errors, against the saved responses and stock models."""

import itertools
import math
import shutil
import statistics
from collections import defaultdict

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from launchers.sweep import comparison
from tests.support import runs, tiny
from trainers.algorithms.held_out import Mean
from trainers.commands import evaluate, preview
from trainers.config import objective
from trainers.config.errors import ConfigError

REWARDS = """
def share(text):
    return sum(c.isdigit() for c in text) / max(len(text), 1)

def judge(completions, n):
    assert n[0] < 10, "a held-out row"
    return [share(text) for text in completions]

def exact(solution_str, extra_info):
    if extra_info["n"] == 21 and len(solution_str) % 2:
        raise ValueError("malformed")
    return {"score": share(solution_str) - 0.1, "length": len(solution_str)}
"""
SOURCES = ("openai/gsm8k", "aime", "aime")


def rows_from(first, count):
    return [
        {"question": f"add {'3' * (n % 7)}+{n}?", "answer": str(n), "n": n, "data_source": SOURCES[n % 3]}
        | {"extra_info": {"n": n, "odd": bool(n % 2)}}
        for n in range(first, first + count)
    ]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("held_out")
    (root / "my.py").write_text(REWARDS)
    for name, first, count in (("main", 10, 7), ("a", 20, 6), ("b", 30, 5)):
        tiny.write_rows(root / f"{name}.jsonl", rows_from(first, count))
    return root


@pytest.fixture(scope="module")
def sets(files):
    return f"eval.sets={{a:{files}/a.jsonl,b:{files}/b.jsonl}}"


@pytest.fixture(scope="module")
def words(small, files, sets):
    return [
        *(*small, "algo=grpo", "train.steps=2", "checkpoint.every=1", "eval.every=1", "eval.samples=4"),
        *(f"data.eval={files}/main.jsonl", sets, "eval.by=data_source", "eval.pass_score=0.1"),
        *(f"reward.function={files}/my.py:judge", f"eval.reward.function={files}/my.py:exact"),
        "checkpoint.best=eval/b/by/openai/gsm8k/best@2",
    ]


@pytest.fixture(scope="module")
def alone(words, tmp_path_factory):
    return runs.here(tmp_path_factory.mktemp("alone"), *words)


def saved(run, step):
    return runs.lines(run / "eval" / f"step-{step}.jsonl")


def evaluation(row):
    return {name: value for name, value in row.items() if name.startswith("eval/")}


def worked_out(records):
    """Return the metrics of an evaluation with four samples, from every choice of k of each row's responses."""
    scopes = defaultdict(lambda: defaultdict(list))
    for record in records:
        prefix = f"eval/{record['set']}/" if record["set"] else "eval/"
        for scope in (prefix, f"{prefix}by/{record['row']['data_source']}/"):
            scopes[scope][record["row"]["n"]].append(record)

    metrics = {}
    for scope, rows in scopes.items():
        figures = defaultdict(list)
        for responses in rows.values():
            rewards = [one["reward"] for one in responses]
            right = [one["score"] is not None and one["score"] >= 0.1 for one in responses]
            assert len(responses) == 4 and right == [one["correct"] for one in responses]
            figures["reward"].append(statistics.fmean(rewards))
            figures["parts/length"].append(statistics.fmean(one["parts"].get("length", 0) for one in responses))
            for name in ("accuracy", "avg@4"):
                figures[name].append(statistics.fmean(right))
            for k in (1, 2, 4):
                figures[f"pass@{k}"].append(statistics.fmean(map(any, itertools.combinations(right, k))))
            for k in (2, 4):
                figures[f"best@{k}"].append(statistics.fmean(map(max, itertools.combinations(rewards, k))))
        for name, values in figures.items():
            metrics[scope + name] = statistics.fmean(values)
            if len(values) > 1:
                metrics[f"{scope}{name}_stderr"] = statistics.stdev(values) / math.sqrt(len(values))
        metrics[f"{scope}failures"] = sum(one["score"] is None for responses in rows.values() for one in responses)
    return metrics


def assert_follows_from_responses(run):
    for row in runs.metrics(run):
        records = saved(run, row["step"])
        assert len(records) == 4 * (7 + 6 + 5)
        assert evaluation(row) == pytest.approx(worked_out(records))
        for record in records:
            digits = sum(map(str.isdigit, record["response"])) / max(len(record["response"]), 1)
            lowest = min(one["score"] for one in records if one["set"] == record["set"] and not one["failure"])
            assert record["reward"] == pytest.approx(min(lowest, 0) if record["failure"] else digits - 0.1)


def test_scores_equal_those_of_the_saved_responses(alone):
    assert_follows_from_responses(alone)
    rows = runs.metrics(alone)
    assert any(row["eval/a/failures"] for row in rows) and 0 < rows[0]["eval/b/accuracy"] < rows[0]["eval/b/pass@4"]
    assert (alone / "best" / "model.safetensors").exists()


@pytest.fixture(scope="module")
def others(common, sft, files, sets, model_folder, other_model):
    """The overrides of the algorithms that have a held-out loss."""
    for name, first, count in (("train", 0, 5), ("a", 20, 6), ("b", 30, 5)):
        pairs = [
            {"prompt": row["question"], "chosen": row["answer"], "rejected": "ab" * (1 + row["n"] % 3)}
            | {"n": row["n"] % 2}
            for row in rows_from(first, count)
        ]
        tiny.write_rows(files / f"pairs_{name}.jsonl", pairs)
    paired = [
        *common,
        f"data.train={files}/pairs_train.jsonl",
        sets.replace(f"{files}/", f"{files}/pairs_"),
        "eval.by=n",
    ]
    by_algo = {
        "sft": [*sft, sets, "eval.by=extra_info.odd", "model.lora.rank=2"],
        "pretrain": [*common, "algo=pretrain", "data.max_length=8", sets],
        "distill": [
            *common,
            "algo=distill",
            f"algo.teacher={other_model}",
            "rollout.max_new_tokens=6",
            sets,
            "eval.by=n",
        ],
        **{algo: [*paired, f"algo={algo}"] for algo in ("dpo", "kto", "reward_model")},
    }
    return {algo: [*own, "train.steps=1"] for algo, own in by_algo.items()}


@pytest.fixture(scope="module")
def trained(others, tmp_path_factory):
    return {algo: runs.here(tmp_path_factory.mktemp(algo), *own) for algo, own in others.items()}


@pytest.mark.launch
def test_two_ranks_give_the_same(words, alone, others, trained, tmp_path):
    # Ranks that share one model must count each row once.
    meshes = {"pretrain": "engine.cp=2", "dpo": "engine.pp=2", "kto": "engine.tp=2"}
    on_meshes = {tmp_path / "mesh" / algo: [*others[algo], "engine=mesh", word] for algo, word in meshes.items()}
    runs.on_ranks(2, {tmp_path / "rl": words} | {tmp_path / algo: own for algo, own in others.items()} | on_meshes)
    assert_follows_from_responses(tmp_path / "rl")
    assert saved(tmp_path / "rl", 2) == saved(alone, 2)
    for run in [*(tmp_path / algo for algo in others), *on_meshes]:
        for row, wanted in zip(runs.metrics(run), runs.metrics(trained[run.name]), strict=True):
            assert evaluation(row) == pytest.approx(evaluation(wanted), rel=1e-3, abs=1e-5), run


def test_a_set_scores_as_it_would_as_data_eval(words, alone, others, trained, files, tmp_path):
    cases = {"rl": (words[:-1], alone)} | {
        algo: (others[algo], trained[algo]) for algo in ("pretrain", "kto", "distill")
    }
    for algo, (own, run) in cases.items():
        own = [word for word in own if not word.startswith("eval.sets")]
        path = files / ("pairs_b.jsonl" if algo == "kto" else "b.jsonl")
        _, row = runs.metrics(runs.here(tmp_path / algo, *own, f"data.eval={path}", "train.steps=1"))
        of_set = {name.replace("eval/b/", "eval/"): v for name, v in runs.metrics(run)[1].items() if "eval/b/" in name}
        assert of_set and evaluation(row) == pytest.approx(of_set), algo
    assert [record["reward"] for record in saved(trained["distill"], 1)] == [None] * 11


def test_a_held_out_loss_has_the_error_of_its_rows(trained, model_folder):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(model_folder), tiny.tokenizer()
    losses = {}
    for row in rows_from(20, 6) + rows_from(30, 5):
        prompt = tokenizer.encode(f"<user>{row['question']}<eos><assistant>")
        answer = tokenizer.encode(f"{row['answer']}<eos>")
        labels = torch.tensor([[-100] * len(prompt) + answer])
        losses[row["n"]] = model(torch.tensor([prompt + answer]), labels=labels).loss.item()
    first = runs.metrics(trained["sft"])[0]
    # Every answer has as many tokens, so the mean over tokens is that over rows.
    for scope, numbers in {
        "": losses,
        "a/": range(20, 26),
        "b/by/true/": [31, 33],
        "by/false/": [20, 22, 24, 30, 32, 34],
    }.items():
        values = [losses[n] for n in numbers]
        assert first[f"eval/{scope}loss"] == pytest.approx(statistics.fmean(values), abs=1e-5)
        assert first[f"eval/{scope}loss_stderr"] == pytest.approx(
            statistics.stdev(values) / len(values) ** 0.5, abs=1e-5
        )


def test_rows_of_unequal_weight_have_the_error_that_resampling_finds():
    random = np.random.default_rng(0)
    counts = random.integers(1, 200, 400).astype(float)
    totals = counts * random.normal(2, 1, 400)
    draws = random.integers(400, size=(4000, 400))
    resampled = totals[draws].sum(axis=1) / counts[draws].sum(axis=1)
    assert Mean(totals, counts).estimate(np.arange(400)) == pytest.approx((resampled.mean(), resampled.std()), rel=0.04)


def test_a_columns_values_divide_the_pairs_between_them(trained, files, tmp_path, others):
    even = tiny.write_rows(tmp_path / "even.jsonl", runs.lines(files / "pairs_a.jsonl")[::2])
    own = [word for word in others["dpo"] if not word.startswith("eval.")]
    _, row = runs.metrics(runs.here(tmp_path / "run", *own, f"data.eval={even}"))
    last = runs.metrics(trained["dpo"])[1]
    of_value = {name.replace("a/by/0/", ""): value for name, value in last.items() if "/a/by/0/" in name}
    assert evaluation(row) == pytest.approx(of_value, abs=1e-6) and row["eval/margin_stderr"] > 0


def test_a_resume_loses_no_response_and_a_private_set_stays_private(words, alone, files, tmp_path):
    run = tmp_path / "run"
    shutil.copytree(alone, run, ignore=shutil.ignore_patterns("step-2", "final"))
    private = shutil.copy(files / "a.jsonl", tmp_path / "a.jsonl")
    private.chmod(0o600)
    runs.here(run, *words, f"eval.sets.a={private}")
    assert saved(run, 2) == saved(alone, 2) == saved(run / "earlier/steps-2-2", 2)
    assert runs.results(run) == runs.results(alone) and not runs.summary(run)["measure_changes"]
    for name in ("eval", "report.html", "earlier/steps-2-2/eval"):
        assert not (run / name).stat().st_mode & 0o077, name


def test_evaluate_needs_only_the_sets_and_their_reward(model_folder, files, sets, tmp_path, capsys):
    own = [
        f"model.path={model_folder}",
        "data=file",
        sets,
        "rollout.max_new_tokens=8",
        "eval.reward.parts.math.weight=2",
    ]
    own += [f"eval.reward.parts.mine.function={files}/my.py:exact", "reward=python", "reward.function=absent.py:f"]
    run = runs.call(evaluate, tmp_path, *own, "eval.max_rows=1")
    (row,) = runs.metrics(run)
    rewards = [2 * record["parts"]["math"] + record["parts"]["mine"] for record in saved(run, 0)]
    assert [row["eval/a/reward"], row["eval/b/reward"]] == pytest.approx(rewards) and "eval/a/reward_stderr" not in row
    assert f"{statistics.fmean(rewards):.4f} \N{PLUS-MINUS SIGN} " in capsys.readouterr().out


def test_an_agents_own_reward_yields_to_the_held_out_one(common, files, tmp_path):
    (tmp_path / "agent.py").write_text(
        "async def act(client, question):\n"
        "    await client.chat.completions.create(model='m', messages=[{'role': 'user', 'content': question}])\n"
        "    return 7.0 + len(question)"
    )
    own = [
        *common,
        f"rollout.agent={tmp_path}/agent.py:act",
        "rollout.max_new_tokens=8",
        f"eval.sets.b={files}/b.jsonl",
    ]
    run = runs.call(evaluate, tmp_path / "run", *own, f"eval.reward.function={files}/my.py:exact")
    (row,) = runs.metrics(run)
    assert row["eval/b/reward"] < 1 and row["eval/b/tool_use"] == 0
    for record in saved(run, 0):
        assert 7 + len(record["row"]["question"]) in record["parts"].values() and record["messages"]


def test_an_environments_reward_is_not_added_to_the_held_out_one(small, files, tmp_path):
    (tmp_path / "world.py").write_text(
        "class World:\n    def reset(self, **row):\n        pass\n\n    def get_reward(self):\n        return 5.0\n\n"
        "def length(completion_ids):\n    return [len(ids) for ids in completion_ids]"
    )
    own = [*small, "algo=grpo", "train.steps=1", f"rollout.environment={tmp_path}/world.py:World"]
    own.append(f"reward.function={tmp_path}/world.py:length")
    run = runs.here(tmp_path / "run", *own, f"data.eval={files}/b.jsonl", f"eval.reward.function={files}/my.py:exact")
    _, row = runs.metrics(run)
    assert row["sampling/score"] > 5 and row["eval/reward"] < 1 and row["eval/parts/World"] == 5


def test_an_algorithm_that_reads_its_own_held_out_rows_refuses_sets(sft, sets, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from trainers.algorithms.base import Algorithm\n\n"
        "class Mine(Algorithm):\n    roles = plan = batches = evaluate = state = load_state = None"
    )
    with pytest.raises(ConfigError, match=r"eval\.sets has no effect: .*Mine evaluates in its own way"):
        runs.here(tmp_path / "run", *sft, sets, f"algo._target_={tmp_path}/mine.py:Mine")


def test_overlong_prompts_are_left_out_only_when_asked(small, rows_file, tmp_path, capsys, caplog):
    own = [*small, "algo=grpo", "train.steps=2", runs.HELD_OUT, "data.max_length=13", "eval.by=n"]
    with pytest.raises(ConfigError, match=r"6 of 10 prompts exceed .* data\.drop_overlong=true"):
        runs.here(tmp_path / "run", *own)
    run = runs.here(tmp_path / "run", *own, "data.drop_overlong=true")
    assert "6 of 10 prompts of data.train are left out" in caplog.text and "6 of data.eval" in capsys.readouterr().out
    last = runs.metrics(run)[-1]
    assert last["data/overlong_rows"] == last["eval/overlong_rows"] == 6 and "eval/by/4/reward" not in last
    assert [(record["by"], record["row"]["n"]) for record in saved(run, 2)] == [(str(n), n) for n in range(4)]
    short = tiny.write_rows(tmp_path / "short.jsonl", runs.lines(rows_file)[:4])
    by_hand = runs.here(tmp_path / "short", *own, f"data.train={short}", "eval.max_rows=4")
    torch.testing.assert_close(runs.weights(run), runs.weights(by_hand), atol=0, rtol=0)
    with pytest.raises(ConfigError, match="its rows: 4 before, and 5 now"):
        runs.here(run, *own, "data.drop_overlong=true", "data.max_length=14", "train.steps=3")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("eval.sets.by=A", "cannot have a set named `by`"),
        ("eval.sets.a=split", r"eval\.sets\.a names no data"),
        ("eval.sets.a=absent.jsonl", r"Cannot read eval\.sets\.a=absent\.jsonl"),
        ("eval.sets.a=TRAIN", r"eval\.sets\.a has the rows of .*, which is in data\.train"),
        ("eval.sets.a=A eval.by=level", r"a\.jsonl, line 1 has no value in eval\.by=level"),
        ("eval.sets.a=A eval.by=extra_info", "cannot be part of a metric's name"),
        ("eval.by=n", r"eval\.by has no effect without data\.eval"),
        ("eval.sets.a=A eval.reward.weight=1", r"eval\.reward needs a `function`"),
        ("eval.sets.a=A eval.reward.fuction=a", r"eval\.reward\.fuction is not valid"),
        ("eval.sets.a=A eval.reward.function=absent.py:f", r"eval\.reward\.function=absent\.py"),
        ("eval.sets.a=A algo=pretrain eval.by=n", r"eval\.by has no effect under algo=pretrain"),
        ("eval.sets.a=A algo=sft eval.reward.name=math", "no effect under algo=sft"),
        ("data.drop_overlong=true data.max_length=2", r"leaves no row of data\.train"),
    ],
)
def test_a_mistake_is_refused_before_the_weights_load(more, message, common, files, rows_file, tmp_path):
    more = more.replace("=A", f"={files}/a.jsonl").replace("TRAIN", str(rows_file)).split()
    sampling = [] if "algo=" in " ".join(more) else ["rollout.max_new_tokens=8", "reward=python", runs.reward("digits")]
    with pytest.raises(ConfigError, match=message):
        runs.call(preview, tmp_path, *common, *sampling, *more)


def test_a_sweep_ranks_by_what_the_held_out_figure_means(words, files):
    def configs(*choices, metric=()):
        return [runs.job(*words, *metric, choice).config for choice in choices]

    judges = configs(runs.reward("digits"), runs.reward("constant"))
    assert comparison.choose(judges, False) == comparison.Objective("eval/reward", "maximize")
    assert "eval.reward.function" in comparison.difference(
        configs("seed=0", f"eval.reward.function={files}/my.py:judge"), "eval/a/reward", False
    )
    moved = configs("seed=0", "eval.sets.a=other.jsonl")
    assert "eval.sets.a" in comparison.difference(moved, "eval/a/by/x/y/accuracy", False)
    assert not comparison.difference(moved, "eval/b/accuracy", False)
    goals = {"eval/a/by/x/y/pass@2": "maximize", "eval/b/loss": "minimize", "eval/reward_stderr": None}
    assert {name: objective.known_goal(judges[0], name) for name in goals} == goals


def test_a_split_keeps_each_row_with_its_value_and_a_hub_run_takes_files_as_sets(small, files, tmp_path):
    repository = tiny.write_repository(tmp_path / "hub", {"train": rows_from(0, 12)})
    own = [*small, "data=gsm8k", f"data.repo={repository}", "data.train=train", "data.eval=split", "data.split=2,1"]
    run = runs.here(tmp_path / "run", *own, "algo=grpo", "train.steps=1", "eval.by=n", f"eval.sets.b={files}/b.jsonl")
    records = saved(run, 1)
    assert [record["set"] for record in records] == [None] * 4 + ["b"] * 5
    assert [record["by"] for record in records] == [str(record["row"]["n"]) for record in records]
