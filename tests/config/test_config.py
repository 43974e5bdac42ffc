import json
import os
import re

import pytest
import yaml
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser

from launchers.job import Job, make_job
from launchers.node.folder import note_command
from tests.support import inline, runs
from trainers.config.errors import ConfigError
from trainers.config.groups import CONF_DIR, groups
from trainers.config.loading import arguments
from trainers.config.loading.compose import new_folder
from trainers.config.relevance import refuse_ineffective
from trainers.config.stored import from_dict, to_dict

CUSTOM = ["algo=custom", "model.module._target_=my.py:Module", "data.dataset._target_=my.py:Rows"]
NEEDS = {
    "data=file": ["data.train=rows.jsonl"],
    "data=megatron": ["algo=pretrain", "data.train=corpus"],
    "optim=custom": ["optim._target_=torch.optim.SGD"],
    "reward=python": ["reward.function=my.py:f"],
    **{f"experiment={name}": ["hw.devices=8"] for name in ("dapo_qwen25_32b", "ppo_qwen25_32b_ascend")},
    "reward=http": ["reward.url=http://127.0.0.1:5000/get_reward"],
    "reward=model": ["reward.path=scorer"],
    "reward=mix": ["reward.parts.math.weight=1", "reward.parts.style.path=scorer"],
    "algo=distill": ["algo.teacher=teacher"],
    **{f"algo={name}": ["data=file", "data.train=rows.jsonl"] for name in ("dpo", "kto", "reward_model")},
    **dict.fromkeys(["algo=custom", "model=custom", "data=custom"], CUSTOM),
}


@pytest.mark.parametrize(
    "choice", [f"{group}={option}" for group, options in groups().items() for option in options if option != "null"]
)
def test_every_option_is_valid_alone_and_reaches_the_workers_whole(choice):
    config = runs.job(choice, *NEEDS.get(choice, [])).config
    assert from_dict(to_dict(config)) == config


def test_eight_gpus_train_the_same_config():
    one, eight = (to_dict(runs.job(f"hw={hw}", "output_dir=x").config) for hw in ("cpu", "cuda8"))
    assert (eight["hw"]["devices"], eight["hw"]["backend"]) == (8, "nccl")
    for config in (one, eight):
        del config["hw"], config["train"]["micro_tokens"]
    assert one == eight


def test_small_run_values_stay_with_the_embedded_task_and_its_model():
    assert runs.job().config.optim.lr > 1e-5
    assert runs.job("algo=sft", "data=gsm8k").config.optim.lr == 1e-5
    assert runs.job().config.rollout.max_new_tokens == 24
    larger = runs.job("model.path=Qwen/Qwen3-8B").config
    assert (larger.optim.lr, larger.rollout.max_new_tokens, larger.algo.overlong_buffer) == (1e-6, 512, 102)
    other = runs.job("data=gsm8k").config
    assert (other.optim.lr, other.rollout.max_new_tokens, other.train.steps) == (1e-6, 512, None)
    assert runs.job("rollout.max_new_tokens=1000").config.algo.overlong_buffer == 200


def test_the_length_that_the_user_gives_wins():
    train = runs.job("train.epochs=2").config.train
    assert (train.steps, train.epochs) == (None, 2)


@pytest.mark.parametrize(
    "text",
    [
        "007",
        "1e5",
        "~/x",
        "数据/运行",
        "^docker0,lo",
        "?a=1",
        "a b",
        "it's",
        "$(touch x); `y`",
        "${HOME}",
        "a\nb",
        " a",
        "[a]",
        "{a:b}",
        "true",
        "a\\",
    ],
)
def test_text_stays_text(text):
    config = runs.job(f"hw.env.NEW={text}", f"model.path={text}").config
    assert config.hw.env["NEW"] == config.model.path == text


def test_spellings_from_other_tools():
    config = runs.job("+algo=grpo", "hw.env={A:b}", "model.lora.rank=2", "model.lora.targets=q_proj,v_proj").config
    assert (config.algo.name, config.hw.env["A"], config.model.lora.targets) == ("grpo", "b", ["q_proj", "v_proj"])
    assert runs.job("model.lora.rank=2", "model.lora.targets=all-linear").config.model.lora.targets is None


def test_a_key_without_effect_passes_at_its_default_or_where_one_job_of_a_sweep_reads_it():
    assert not runs.job("algo.critic_warmup=0", "data.workers=0", "data.eval=null", "eval.max_rows=4").ineffective_keys
    sweep = [["hw=cpu", f"algo={name}", "algo.critic_warmup=1"] for name in ("grpo", "dapo", "ppo")]
    idle = [make_job(runs.composed(*words), words).ineffective_keys for words in sweep]
    refuse_ineffective(idle)
    with pytest.raises(ConfigError, match="no effect under algo=grpo"):
        refuse_ineffective(idle[:2])


def test_variables_yield_to_the_command_line():
    environ = {"NPROC": "2", "OUTPUT_DIR": "a ${b}", "MASTER_PORT": ""}
    found = arguments.from_variables(environ, ["hw.devices=3"])
    assert list(found) == ["OUTPUT_DIR"]
    assert runs.composed(*found.values()).output_dir == "a ${b}"


def test_runs_started_in_one_second_get_a_folder_each():
    assert len({new_folder("dapo") for _ in range(20)}) == 20


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["rollout.temperature=0"], "rollout.temperature=0.0 is not valid"),
        (["optim.lr=nan"], "optim.lr=nan is not valid"),
        (["algo.loss_aggregation=mean"], "one of token-mean"),
        (["train.mini_batch_size=99"], "exceeds train.batch_size"),
        (["train.steps=1", "train.epochs=1"], "Give one of them"),
        (["data=file"], "data.train has no value"),
        (["data.train=rows.jsonl"], "add data=file"),
        (["reward=python"], "reward.function"),
        (["reward.function=my.py:f"], "no effect without reward=python"),
        (["reward=[math,python]"], "a run takes one reward"),
        (["optim.lr=1e-6,1e-5"], "Add -m"),
        (["algo=sft", "rollout.samples=4"], "rollout.samples has no effect under algo=sft"),
        (["algo=sft", "reward=math"], "reward has no effect under algo=sft"),
        (["algo.critic_warmup=3"], "no effect under algo=dapo"),
        (["model.lora.alpha=8"], "no effect without a model.lora.rank"),
        (["model.quantize=nf4"], "nothing to train"),
        (["reward=mix"], "reward=mix needs parts"),
        (["reward=mix", "reward.parts.style.weight=2"], "reward.parts.style needs"),
        (["reward=mix", "reward.parts.math.wieght=2"], "reward.parts.math.wieght is not valid"),
        (["algo=custom"], "needs model.module._target_"),
        (["--train.steps", "5"], "train.steps=5"),
    ],
)
def test_mistakes_name_the_key_and_the_fix(overrides, message):
    with pytest.raises(ConfigError, match=message):
        runs.job(*overrides)


def test_secrets_reach_the_workers_and_no_file(monkeypatch):
    secrets = ["hw.env.HF_TOKEN=hush", "hw.env.HTTPS_PROXY=me:hush@proxy:3128", "data.dataset.token=hush"]
    made = runs.job(*CUSTOM, *secrets, "hw.env.HF_HOME=/scratch/hf_cache", "data.dataset.eos_token=end")
    written = json.dumps(made.to_json())
    assert "hush" not in written and "/scratch/hf_cache" in written and '"end"' in written
    monkeypatch.setattr(os, "environ", made.environment())
    assert Job.from_json(json.loads(written)) == made


@pytest.mark.parametrize(
    "words",
    [
        ["reward=http", "reward={url:'http://me:hush@server'}"],
        ["reward=http", "reward.url=http://me:hush@server", "reward.url=http://server"],
        ["hw.env={HF_TOKEN:hush}"],
        ["hw.env={HF_TOKEN:918273}"],
        ["reward=mix", "reward.parts={a:{url:'http://server?key=hush'}}"],
    ],
)
def test_no_spelling_of_a_secret_is_stored(words):
    assert not re.search("hush|918273", json.dumps(runs.job(*words).to_json()))


@pytest.mark.parametrize(
    "line",
    [
        "hw.env.AUTH=hush more",
        "hw.env.A=Bearer hush",
        "--hw.env.HF_TOKEN=hush more",
        "data.train=[http://a?token=hush]",
    ],
)
def test_a_mistake_does_not_echo_a_secret(line):
    with pytest.raises(ConfigError, match="Cannot read") as caught:
        arguments.parse(line.split())
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("key", ["hw.env.HF_TOKEN", "hw.env", "reward.url", "reward"])
def test_the_placeholder_of_a_secret_is_refused(key):
    with pytest.raises(ConfigError, match=f"{key} is <hidden>, since no file keeps a secret"):
        runs.job(f"{key}=<hidden>")


def test_the_noted_command_names_its_config_files_and_the_folder_to_give(tmp_path):
    def noted(*words):
        job = runs.job(*words, "--config-dir", "mine", "-cn=other", f"output_dir={tmp_path}")
        note_command(job)
        return (job.folder / "logs/commands.log").read_text().splitlines()[1].split()[3:]

    assert noted("seed=1", "sweep.metric=loss") == [
        "--config-dir=mine",
        "-cn=other",
        "seed=1",
        f"output_dir={tmp_path}",
    ]
    assert noted("evaluate")[2:] == ["command=evaluate", f"output_dir={tmp_path}"]


def test_a_sweeps_job_can_be_typed_again(monkeypatch):
    monkeypatch.setenv("GIVEN", "hush")
    typed = ["hw=cpu", "output_dir=a", "++hw.env.HF_TOKEN=${oc.env:GIVEN}", "data.system_prompt=a\\ b,c"]
    ((written, _),) = BasicSweeper.split_arguments(OverridesParser.create().parse_overrides(typed), None)
    job = make_job(runs.composed("hw=cpu"), written)
    again = runs.job(*job.overrides).config
    assert "hush" not in str(job.overrides) and (again.hw.env["HF_TOKEN"], again.data.system_prompt) == ("hush", "a b")


def test_a_users_file_takes_the_place_of_the_built_in_one_of_its_name(tmp_path, monkeypatch, capsys):
    def shown(*words):
        return yaml.safe_load(inline.command(monkeypatch, capsys, *words, f"--config-dir={tmp_path}", "--cfg", "job"))

    recipe = "experiment/sft_zero3_multinode.yaml"
    (tmp_path / "experiment").mkdir()
    (tmp_path / recipe).write_text((CONF_DIR / recipe).read_text() + "\nseed: 41\n")
    (tmp_path / "config.yaml").write_text("another: program\n")
    assert shown("experiment=sft_zero3_multinode")["seed"] == 41
    (tmp_path / "config.yaml").write_text((CONF_DIR / "config.yaml").read_text() + "\nseed: 42\n")
    assert shown()["seed"] == 42


def test_a_copy_of_the_first_releases_config_still_runs(tmp_path, monkeypatch, capsys):
    copy = yaml.safe_load((CONF_DIR / "config.yaml").read_text())
    copy["hydra"]["callbacks"] = {"dry_run": {"_target_": "launchers.sweep.SpareTheStudy"}}
    copy["seed"] = 42
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(copy))
    words = [f"--config-dir={tmp_path}", "hw=cpu", inline.PRETEND, f"output_dir={tmp_path}/run"]
    inline.command(monkeypatch, capsys, *words)
    assert runs.metrics(tmp_path / "run")[0]["eval/loss"] == 42


def test_hw_auto_says_that_it_leaves_a_users_profile_unused(tmp_path, monkeypatch, capsys):
    (tmp_path / "hw").mkdir()
    (tmp_path / "hw" / "cuda1.yaml").write_text((CONF_DIR / "hw" / "cuda1.yaml").read_text())
    printed = inline.command(monkeypatch, capsys, f"--config-dir={tmp_path}", inline.PRETEND, "dry_run=true")
    assert "To use yours, add hw=cuda1." in printed


def test_text_stays_text_in_a_sweep():
    words = ["-m", "hw.env.A=^docker0,lo", "hw.env.B=cost ${price}", "data.train=007,1.10,true"]
    assert arguments.parse(words).overrides == [
        *("++hw.env.A='^docker0,lo'", "++hw.env.B='cost \\${price}'", "data.train='007','1.10','true'")
    ]
