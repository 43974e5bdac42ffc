"""`resume RUN` and `evaluate RUN`: what the stored config, the overrides and the working folder come to."""

import json
import shlex
import shutil

import pytest

import trainers
from tests.support import reopened, runs
from trainers.config.errors import ConfigError
from trainers.config.stored import to_dict
from trainers.run.run_files import saved_steps

KEPT = ["checkpoint.every=1", "checkpoint.keep=9"]
SECRET = "hunter2hunter2"


@pytest.fixture(scope="module")
def stored(small, tmp_path_factory):
    """A run that no test changes."""
    words = [*small, *KEPT, runs.HELD_OUT, "eval.every=1", "eval.samples=4", "optim.schedule=cosine"]
    words += ["optim.min_lr=1e-3", "hw.env.MINE=1", "data.chat_template_kwargs={}", "wandb.name=a ${b}"]
    return runs.here(tmp_path_factory.mktemp("stored"), *words, "algo=dapo", "algo.dynamic_sampling=false")


@pytest.fixture
def run(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "run")


def differences(job, folder):
    def flat(node, prefix=""):
        if not isinstance(node, dict):
            return {prefix[:-1]: node}
        return {key: value for name in node for key, value in flat(node[name], f"{prefix}{name}.").items()}

    was, now = flat(runs.config(folder)), flat(to_dict(job.config))
    changed = {key: now.get(key) for key in was | now if was.get(key) != now.get(key)}
    return {key: value for key, value in changed.items() if key not in ("dry_run", "output_dir")}


def test_overrides_change_their_keys_and_what_follows_from_them(stored):
    def changed(*words):
        return differences(reopened.job("resume", stored, *words), stored)

    assert changed() == {}
    assert changed("reward=python", "data=file") == {}
    assert changed("train.epochs=2") == {"train.epochs": 2, "train.steps": None}
    assert changed("rollout.max_new_tokens=5") == {"rollout.max_new_tokens": 5, "algo.overlong_buffer": 1}
    assert changed("optim.schedule=constant") == {"optim.schedule": "constant", "optim.min_lr": 0}
    assert changed("reward=math") == {"reward.name": "math", "reward.function": None}
    assert changed("hw.env={}", "hw.env.A=1").items() >= {"hw.env.MINE": None, "hw.env.A": "1"}.items()
    assert changed("engine=auto")["engine.adjustable"] == ["train.micro_tokens", "model.gradient_checkpointing"]

    moved = changed("hw=cuda8", "launcher=slurm", "launcher.nodes=2", "rollout=vllm")
    assert (moved["hw.devices"], moved["train.micro_tokens"], moved["launcher.name"]) == (8, 8192, "slurm")
    assert moved["hw.env.MALLOC_MMAP_THRESHOLD_"] is None and "False" in moved["hw.env.PYTORCH_ALLOC_CONF"]
    assert {key for key in moved if key.startswith("rollout.")} == {
        *("rollout.name", "rollout._target_", "rollout.importance_cap")
    }
    # A variable that was typed goes on beating the shell's, until the profile is replaced.
    assert reopened.job("resume", stored).is_typed("MINE")
    assert not reopened.job("resume", stored, "hw=cpu2").is_typed("MINE")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("resume", "needs a run's folder"),
        ("evaluate step=2", "needs a run's folder"),
        ("resume nowhere", "no such folder"),
        ("resume RUN/checkpoints/step-2", "Give RUN step=2"),
        ("resume RUN step=1", "Add output_dir=NEW"),
        ("resume RUN step=7 output_dir=new", "Choose from 1, 2, 3"),
        ("resume RUN step=last", "must be the number of a step"),
        ("resume RUN step=1 output_dir=RUN/logs", "is not empty"),
        ("resume RUN step=1 output_dir=new seed=1", "seed was 0, and is 1"),
        ("resume RUN output_dir=new optim.lr=1", "has taken its 3 steps"),
        ("resume RUN algo=grpo", "cannot be applied to a run's stored config"),
        ("resume RUN optim.lrr=1", "Did you mean optim.lr"),
        ("resume RUN algo.critic_warmup=2", "no effect under algo=dapo"),
        ("resume RUN -m seed=1,2", "does not take -m"),
        ("resume RUN doctor", "two commands"),
        ("evaluate RUN step=1 eval.checkpoint=x", "Give one of them"),
        ("export RUN", "and a folder to write"),
        ("export RUN to=RUN/final", "is not empty"),
        ("export RUN to=RUN/config.yaml/new", "RUN/config.yaml is no writable folder"),
        ("export RUN to=new dtype=int8", "one of fp32, bf16, fp16"),
        ("export RUN to=new merge=true", "no effect without LoRA"),
        ("export RUN to=new private=false", "no effect without export.hub"),
        ("export RUN to=new hub=name", "OWNER/NAME"),
        ("export RUN to=new optim.lr=1", "no effect on an export"),
        ("export RUN output_dir=new", "`to=`"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(words, message, stored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = reopened.contents(stored)
    with pytest.raises(ConfigError) as caught:
        reopened.here(*words.replace("RUN", str(stored)).split())
    assert message.replace("RUN", str(stored)) in str(caught.value)
    assert not list(tmp_path.iterdir()) and reopened.contents(stored) == before


def test_a_fork_has_the_keys_of_its_step_and_outlives_its_origin(run, stored, tmp_path):
    shutil.rmtree(run / "checkpoints/step-3")
    reopened.here("resume", run, "optim.lr=5e-3", "algo.clip_high=0.1")
    fork = tmp_path / "fork"
    assert "at step 1" in reopened.job("resume", run, "step=1", f"output_dir={fork}").notes["fork of"]
    assert not fork.exists()

    fork.mkdir(mode=0o700)
    reopened.here("resume", run, "step=1", f"output_dir={fork}")
    assert not fork.stat().st_mode & 0o077
    runs.assert_same(fork, stored, tolerance=0)
    assert [resume["step"] for resume in json.loads((fork / "resumes.json").read_text())] == [1]
    reopened.here("resume", run, "step=1", f"output_dir={fork}", "train.steps=4")  # The same command resumes it.
    assert [resume["step"] for resume in json.loads((fork / "resumes.json").read_text())] == [1, 3]
    assert saved_steps(fork) == [1, 2, 3, 4]
    with pytest.raises(ConfigError, match="is not empty"):
        reopened.here("resume", run, "step=2", f"output_dir={fork}")

    shutil.rmtree(run)
    logged = (fork / "logs/commands.log").read_text().splitlines()[-1]
    reopened.here(*shlex.split(logged)[3:], "train.steps=5")
    assert runs.summary(fork)["steps"] == 5


def test_each_kept_step_scores_what_its_run_reported(run, tmp_path, capsys):
    reported = runs.metrics(run)
    for step in (0, 2):
        folder = reopened.here("evaluate", run, f"step={step}")
        (row,) = runs.metrics(folder)
        assert row == {key: value for key, value in reported[step].items() if key.startswith(("step", "eval/"))}
        name = f"step-{step}.jsonl"
        assert runs.lines(folder / "eval" / name) == runs.lines(run / "eval" / name)
        assert runs.summary(folder)["steps"] == step and (folder / "rollouts" / name).exists()
    assert reported[0]["eval/reward"] != reported[2]["eval/reward"]
    elsewhere = reopened.here("evaluate", run, f"output_dir={tmp_path}/other", runs.reward("constant"))
    assert runs.metrics(elsewhere)[0]["eval/reward"] == 1 and elsewhere == tmp_path / "other/evaluate"
    with pytest.raises(ConfigError, match="was written by `evaluate`"):
        reopened.job("resume", elsewhere)
    capsys.readouterr()
    reopened.here("preview", run, f"output_dir={tmp_path}/preview")
    assert "<user>add" in capsys.readouterr().out
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(ConfigError, match="no checkpoint left"):
        reopened.job("resume", run)


def test_a_reward_is_told_the_evaluated_step_and_the_runs_length(run, tmp_path):
    code = "def f(completions, trainer_state):\n"
    code += "    return [trainer_state.global_step / trainer_state.max_steps] * len(completions)"
    (tmp_path / "my.py").write_text(code)
    folder = reopened.here("evaluate", run, "step=2", f"reward.function={tmp_path}/my.py:f")
    assert runs.metrics(folder)[0]["eval/reward"] == pytest.approx(2 / 3)
    folder = reopened.here("evaluate", run, "step=2", "eval.keep_step=false")
    assert runs.metrics(folder)[0]["step"] == 0


def test_a_failure_counts_as_the_worst_score_that_training_has_seen(small, tmp_path):
    code = "def f(completions, trainer_state, **_):\n"
    code += "    return [-5, 0, 0, 0] if trainer_state.global_step == 0 else [float('nan'), 1, 1, 1]"
    (tmp_path / "my.py").write_text(code)
    words = ["algo=grpo", f"reward.function={tmp_path}/my.py:f", "reward.max_failed=1", "eval.samples=4"]
    run = runs.here(tmp_path / "run", *small, *words, runs.HELD_OUT, "train.steps=1")
    (row,) = runs.metrics(reopened.here("evaluate", run))
    assert row["eval/reward"] == runs.metrics(run)[-1]["eval/reward"] == (-5 + 3) / 4
    assert "eval/accuracy" not in row
    (row,) = runs.metrics(reopened.here("evaluate", run, "eval.reward.name=math"))
    assert row["eval/reward"] >= 0


def test_training_rows_never_pass_for_held_out_ones(sft, tmp_path):
    run = runs.here(tmp_path / "none", *sft)
    with pytest.raises(ConfigError, match="has held no rows out"):
        reopened.job("evaluate", run)
    split = runs.here(tmp_path / "split", *sft, "data.split=7,3")
    assert runs.metrics(reopened.here("evaluate", split))[0]["eval/loss"] == runs.metrics(split)[-1]["eval/loss"]
    assert reopened.job("evaluate", split, runs.HELD_OUT).config.data.split is None


def test_relative_paths_are_the_runs_and_typed_ones_are_from_here(sft, rows_file, tmp_path, monkeypatch):
    first, second, elsewhere = (tmp_path / name for name in ("first", "second", "elsewhere"))
    for folder in (first, elsewhere):
        folder.mkdir()
        shutil.copy(rows_file, folder / "rows.jsonl")
    monkeypatch.chdir(first)
    runs.here("outputs/lr=1", *sft, "data.train=rows.jsonl")
    shutil.copytree(first, second)
    shutil.copytree(first / "outputs", tmp_path / "alone/outputs")

    monkeypatch.chdir(elsewhere)
    job = reopened.job("resume", "../first/outputs/lr=1", "data.eval=[ro*.jsonl]", "output_dir=new")
    assert (job.workdir, job.config.data.train) == (str(first), "rows.jsonl")
    assert (job.config.data.eval, job.folder) == ([f"{elsewhere}/ro*.jsonl"], elsewhere / "new")
    assert reopened.job("resume", second / "outputs/lr=1").workdir == str(second)
    assert reopened.job("resume", tmp_path / "alone/outputs/lr=1").workdir == str(first)
    shutil.rmtree(first)
    assert reopened.job("resume", tmp_path / "alone/outputs/lr=1").workdir == str(elsewhere)


def test_a_secret_is_typed_again_or_comes_from_the_shell_or_the_site(sft, tmp_path, monkeypatch):
    run = runs.here(tmp_path / "run", *sft, f"hw.env.MY_TOKEN={SECRET}")
    with pytest.raises(ConfigError, match=r"hw\.env\.MY_TOKEN is <hidden>"):
        reopened.job("resume", run)
    reopened.here("export", run, f"to={tmp_path}/model")
    fork = reopened.here("resume", run, f"output_dir={tmp_path}/fork", "train.steps=4", f"hw.env.MY_TOKEN={SECRET}")
    assert not any(SECRET.encode() in content for content in reopened.contents(fork).values())
    with monkeypatch.context() as patch:
        patch.setenv("MY_TOKEN", SECRET)
        reopened.job("resume", run)
    (tmp_path / "site.yaml").write_text(f"hw: {{env: {{MY_TOKEN: {SECRET}}}}}\noptim: {{lr: 1}}")
    monkeypatch.setenv("TRAINERS_SITE", str(tmp_path / "site.yaml"))
    config = reopened.job("resume", run).config
    assert config.hw.env["MY_TOKEN"] == SECRET and config.optim.lr == 1e-2


def test_no_key_of_a_reward_or_secret_keeps_a_run_from_being_exported(small, tmp_path):
    key = "sk-4f9aB27cD81eF63gH50iJ94k"
    code = shutil.copy(runs.ROOT / "tests/support/rewards.py", tmp_path / "my.py")
    judge = shutil.copy(code, tmp_path / f"token={SECRET}.py")
    words = [word for word in small if not word.startswith("reward")]
    words += ["reward=mix", f"eval.reward.parts.mine.function='{judge}:digits'", "checkpoint.best=eval/parts/mine"]
    words += [f"reward.parts.mine.function={code}:digits", runs.HELD_OUT, "train.steps=1", "rollout.max_new_tokens=4"]
    run = runs.here(tmp_path / "run", *words, f"data.system_prompt={key}")
    assert runs.config(run)["eval"]["reward"]["parts"]["mine"]["function"] == "<hidden>"

    with pytest.raises(ConfigError, match=r"data\.system_prompt is <hidden>"):
        reopened.job("export", run, f"to={tmp_path}/model")
    reopened.here("export", run, f"to={tmp_path}/model", f"data.system_prompt={key}")
    reopened.assert_same_model(tmp_path / "model", run / "final")
    assert key not in (tmp_path / "model/training.json").read_text()


@pytest.mark.launch
def test_a_run_with_objects_from_python(model_folder, rows_file, tmp_path):
    def score(completions, **_):
        return [sum(map(str.isdigit, text)) for text in completions]

    words = [f"model.path={model_folder}", "hw=cpu", "algo=grpo", "rollout.max_new_tokens=6", "train.batch_size=2"]
    rows = runs.lines(rows_file)
    objects = {"reward": score, "advantage": lambda rewards: rewards - rewards.mean()}
    run = trainers.train(*words, "train.steps=1", data=rows[:8], eval_data=rows[8:], output_dir=tmp_path, **objects)
    with pytest.raises(ConfigError, match=r"algo\.advantage, reward\.function was passed to trainers\.train"):
        reopened.job("resume", tmp_path)
    reopened.here("evaluate", tmp_path, runs.reward("digits"))
    reopened.here("export", tmp_path, f"to={tmp_path}/model")
    reopened.assert_same_model(tmp_path / "model", run.final)
    more = trainers.train("resume", str(tmp_path), "train.steps=2", **objects)
    assert more.metrics[:2] == run.metrics and more.metrics[-1]["step"] == 2
