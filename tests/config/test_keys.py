"""Every key does something: a run with it is compared with the same run without."""

import contextlib
import functools
import os
import re

import pytest
import torch
import wandb

from launchers import preview
from launchers.dispatch import open_launcher
from launchers.node import environment
from launchers.sweep.slots import SlotPool
from tests.support import modules, runs, tiny
from trainers.config import objective
from trainers.config.errors import ConfigError, RunError
from trainers.devices.cpu import Cpu
from trainers.distributed.peers import Peers

# Each table maps a base, named in `bases`, to the settings that are tried on it one at a time.
RESULT = {
    "large enough for 8 bits": "optim.name=adamw_8bit",
    "grpo": """
        algo.clip_low=0.01 algo.clip_high=0.01 algo.clip_dual=1.01 algo.ratio=sequence algo.kl_coef=0.5
        algo.kl_estimator=k2 algo.loss_aggregation=token-mean algo.baseline=leave-one-out algo.scale_advantages=false
        algo.overlong_buffer=8 algo.mask_truncated=true algo.epochs_per_rollout=2 train.mini_batch_size=2
        rollout.samples=3 rollout.max_new_tokens=5 rollout.temperature=0.7 rollout.top_p=0.7 rollout.top_k=3
        rollout.importance_cap=0.5 rollout.environment=TOOL:echo reward.function=REWARDS:some_constant seed=1
        algo._target_=MINE:Scaled
    """,
    "own algorithm": "algo.options.scale=3",
    "some groups alike": "algo.dynamic_sampling=false algo.max_sampling_rounds=1",
    "ppo": "algo.gamma=0.9 algo.lam=0.9 algo.clip_value=0.001 algo.critic_lr=0.01 algo.critic_warmup=1 "
    "algo.critic_path=SCORER algo.kl_target=0.01",
    "ppo with a target": "algo.kl_horizon=20",
    "environment": "rollout.max_turns=2 rollout.max_reply_tokens=1",
    "classifier": "reward.label=LABEL_1 reward.path=OTHER_CLASSES reward.timeout_seconds=1e-9",
    "a reward that sees its thread": "reward.thread_safe=true",
    "mix": "reward.parts.digits.weight=2 reward.parts.math.weight=2",
    "evaluated": "eval.every=1 eval.samples=2 eval.temperature=1 eval.max_rows=2 data.eval=null "
    "eval.sets.other=OTHER_HELD_OUT eval.by=n eval.reward.name=math eval.pass_score=0.1",
    "sft": """
        optim.lr=0.1 optim.betas=[0.5,0.5] optim.eps=1 optim.weight_decay=0.5 optim.max_grad_norm=0 optim.warmup=2
        optim.schedule=linear train.steps=1 train.batch_size=2 train.precision=bf16
        model.path=OTHER_MODEL model.tokenizer=OTHER_TOKENIZER model.config.rms_norm_eps=0.5 model.lora.rank=2
        model.lora.init=ADAPTER data.train=OTHER_ROWS data.split=[5,5] data.shuffle=false data.max_length=14
        data.prompt_key=answer data.answer_key=question data.system_prompt=abc data.chat_template=none
    """,
    "no length or rate": "train.epochs=0.5 algo.default_lr=0.1",
    "decaying": "optim.min_lr=5e-3",
    "template": "data.chat_template_kwargs.end=abc",
    "lora": "model.lora.alpha=1 model.lora.targets=q_proj model.quantize=nf4",
    "from scratch": "model.shape.num_hidden_layers=2 data.mask_documents=true algo.z_loss=0.1",
    "wsd": "optim.decay=2",
    "hub": "data.repo=OTHER_REPOSITORY data.subset=other",
    "custom": "model.module.dropout=0 data.dataset.size=5 data.eval_dataset.shift=1 data.collator.scale=2 "
    "train.micro_rows=3",
}
PASSES = {
    "sft": "train.micro_tokens=1 hw.micro_tokens=1 model.gradient_checkpointing=true",
    "grpo": "rollout.max_sequences=1 rollout.kv_tokens=1",
}
FORKS = {"custom": "data.workers=1"}
FILES = {
    "grpo": "rollout.dump=false",
    "sft": "checkpoint.every=1 checkpoint.every_minutes=1e-9 checkpoint.keep_every=1",
    "lora": "model.lora.merge=true",
    "saving each step": "checkpoint.keep=1",
    "tensorboard": "logger.tensorboard.dir=${output_dir}/events",
}
DRY_RUN = {
    "cuda": """
        algo.name=mine hw.devices=2 hw.setup_scripts=set.sh hw.env.A=b hw.network_env.A=b hw.interface=ib0
        hw.preload=[libx.so] hw.open_files=9 hw.typical_gib=40 hw.memory_gib=40 hw.gres=dcu hw.vendor=rocm hw.device=cpu
        launcher.python=python3 launcher.port=9000 launcher.grace_seconds=9 launcher.nodes=3 output_dir=there
        slurm.partition=a slurm.account=a slurm.qos=a slurm.time=9 slurm.job_name=a slurm.gres=none slurm.mem=1G
        slurm.cpus_per_task=9 slurm.mem_per_cpu=1G slurm.requeue=false slurm.directives.constraint=a
    """,
    "small_cards": "engine.adjustable=[]",
    "ssh": "launcher.hosts=[b] launcher.hostfile=HOSTS launcher.ssh_port=9 launcher.identity=key "
    "launcher.ssh_config=file launcher.options=[A=b]",
    "vllm": "rollout.memory_share=0.9 rollout.tp=2 rollout.offload=true",
}
WANDB = {"wandb": "wandb.project=a wandb.entity=a wandb.name=a wandb.group=a wandb.tags=[a] wandb.mode=online"}
# Those whose effect takes ranks, a fault, a server or another command, by the file that sets them.
ELSEWHERE = {
    "algorithms/rl/test_functions": "algo.policy_loss algo.entropy_coef",
    "checkpoint/test_best": "checkpoint.best checkpoint.best_goal",
    "checkpoint/test_export": "export.checkpoint export.to export.dtype export.merge export.hub export.private",
    "test_api": "algo.advantage",
    "test_callbacks": "callbacks",
    "algorithms/test_preferences": "algo.beta algo.preference_loss algo.simpo_gamma algo.reference_path "
    "algo.desirable_weight algo.undesirable_weight algo.center_coef",
    "algorithms/test_distill": "algo.teacher algo.reward_coef",
    "algorithms/test_custom": "model.weights model.blocks",
    "algorithms/test_policy_gradient": "algo.max_empty_steps",
    "algorithms/rl/test_cut_responses": "algo.max_cut_steps",
    "algorithms/test_pretrain": "hw.peak_tflops",
    "algorithms/test_pretrain_documents": "train.tokens",
    "checkpoint/test_stage": "train.stage_from",
    "algorithms/test_supervised": "model.trust_remote_code",
    "config/test_keys": "hw.backend hw.masks hw.ports train.tf32 sweep.metric sweep.goal sweep.max_jobs",
    "data/test_reading": "data.drop_thinking",
    "engines/test_ddp": "train.max_skipped",
    "engines/test_engines": "engine.offload engine.deepspeed_json engine.tp engine.pp engine.sp",
    "engines/test_mesh": "engine.cp engine.ep",
    "launchers/test_local": "dry_run",
    "launchers/test_slurm": "launcher.detach",
    "launchers/sweep/test_sweep": "launcher._target_",
    "data/test_image_rows": "data.fetch_images",
    "models/test_hybrids": "model.router_loss",
    "models/test_images": "model.freeze_vision model.image_processor",
    "models/lora/test_dropout": "model.lora.dropout",
    "rollout/test_stop_strings": "rollout.stop",
    "models/hf/test_files": "model.revision",
    "models/lora/test_lora": "model.lora.trust_base",
    "models/lora/test_embeddings": "model.lora.train_embeddings model.resize_embeddings",
    "optim/test_optimizers": "optim._target_ optim.options optim.needs.state_bytes optim.needs.whole_parameters",
    "reporting/test_wandb": "wandb.samples_every",
    "rewards/test_failures": "reward.max_failed",
    "rewards/test_other_tools": "reward.url reward.concurrency reward.retries",
    "rollout/agents/test_environment": "rollout.tool_timeout_seconds",
    "rollout/agents/test_tools": "rollout.tools rollout.agent",
    "algorithms/rl/test_partial_rollouts": "rollout.step_tokens algo.correction",
    "rollout/test_vllm": "rollout.options",
    "test_held_out_scores": "data.drop_overlong",
    "test_evaluating": "preview_rows eval.checkpoint",
    "test_reopening": "eval.keep_step",
    "kernels/test_dispatch": "hw.kernels",
    "test_faults": "hw.timeout_minutes launcher.max_restarts",
}
# What a group's option, or the command's first word, sets to choose a part. A part's weight is a key of reward.parts.
CHOICES = """
    command algo.kind algo.needs.rows algo.needs.trained algo.needs.frozen algo.needs.sampler algo.needs.reward
    algo.needs.group_baseline launcher.name engine.name engine._target_ data.source reward.name reward.weight
    algo.needs.score_head reward.is_fallback rollout.name rollout._target_ logger.wandb
    optim.needs.embedding_state_bytes optim.needs.head_state_bytes optim.needs.bitsandbytes
"""
MINE = """
from trainers.algorithms.policy_gradient import PolicyGradient

class Scaled(PolicyGradient):
    def loss(self, scores, pack):
        loss, metrics = super().loss(scores, pack)
        return self.context.config.algo.options.get("scale", 2) * loss, metrics
"""
# These have a file of their own, or each process that runs one would import torch.
TOOL = """
import threading

def echo(turns):
    return "abc"

def by_thread(completions):
    is_pooled = threading.current_thread().name.startswith("ThreadPoolExecutor")
    return [len(text) + is_pooled for text in completions]
"""


def trials(table):
    return [pytest.param(base, word, id=word) for base, words in table.items() for word in words.split()]


@pytest.fixture(scope="module")
def files(reward_model, adapter, rows_file, tmp_path_factory):
    root, rows = tmp_path_factory.mktemp("keys"), runs.lines(rows_file)
    (root / "mine.py").write_text(MINE)
    (root / "tool.py").write_text(TOOL)
    (root / "hosts").write_text("b\n")
    tiny.tokenizer(tiny.TEMPLATE.replace("<eos>", "<stop>")).save_pretrained(root / "tokenizer")
    card = tiny.write_repository(root / "hub", {"train": rows, "test": rows}) / "README.md"
    other = '{"config_name": "other", "data_files": [{"split": "train", "path": "other.jsonl"}]}'
    card.write_text(card.read_text().replace('"configs": [', f'"configs": [{other}, '))
    return {
        "MINE": root / "mine.py",
        "TOOL": root / "tool.py",
        "REWARDS": runs.reward("").partition("=")[2].rstrip(":"),
        "SCORER": reward_model,
        "ADAPTER": adapter,
        "HOSTS": root / "hosts",
        "CLASSES": tiny.save_classifier(root / "classes", labels=2),
        "OTHER_CLASSES": tiny.save_classifier(root / "other classes", labels=3),
        "OTHER_MODEL": tiny.save(root / "model", seed=1),
        "WIDE_MODEL": tiny.save(root / "wide", intermediate_size=128),
        "OTHER_HELD_OUT": tiny.write_rows(root / "held_out.jsonl", rows[:2]),
        "OTHER_TOKENIZER": root / "tokenizer",
        "OTHER_ROWS": tiny.write_rows(root / "hub" / "other.jsonl", rows[:4]),
        "REPOSITORY": root / "hub",
        "OTHER_REPOSITORY": tiny.write_repository(root / "other hub", {"train": rows[:4]}),
    }


@pytest.fixture(scope="module")
def bases(small, sft, model_folder):
    rl, sft = [*small, "train.steps=2"], [*sft, "train.steps=2"]
    grpo = [*rl, "algo=grpo", "train.mini_batch_size=1"]  # several updates, so that ratios leave 1
    ppo = [*rl, "algo=ppo", "train.mini_batch_size=1", "algo.kl_coef=0.1"]
    cuda = ["hw=cuda8", "algo=sft", "model=qwen3_8b", "data=gsm8k", "output_dir=here"]
    own = [f"data.{key}._target_={runs.module('Points')}" for key in ("dataset", "eval_dataset")]
    return {
        "grpo": grpo,
        "large enough for 8 bits": [*sft, "model.path=WIDE_MODEL", "train.steps=3"],
        "own algorithm": [*grpo, "algo._target_=MINE:Scaled"],
        "some groups alike": [*rl, runs.reward("some_constant")],
        "ppo": ppo,
        "ppo with a target": [*ppo, "algo.kl_target=0.01"],
        "environment": [*grpo, "rollout.environment=TOOL:echo", "rollout.max_new_tokens=40"],
        "classifier": [*grpo, "reward=model", "reward.function=null", "reward.path=CLASSES", "reward.label=LABEL_0"],
        "a reward that sees its thread": [*grpo, "reward.function=TOOL:by_thread"],
        "mix": [*grpo, "reward=mix", "reward.function=null", "reward.parts.digits.function=REWARDS:digits"],
        "evaluated": [*grpo, runs.HELD_OUT],
        "sft": sft,
        "no length or rate": [word for word in sft if not word.startswith(("train.steps", "optim.lr"))],
        "decaying": [*sft, "optim.schedule=linear"],
        "wsd": [*sft, "optim.schedule=wsd"],
        "template": [
            *sft,
            f"data.chat_template={tiny.TEMPLATE.replace('{{ m.content }}', '{{ m.content }}{{ end }}')}",
        ],
        "lora": [*sft, "model.lora.rank=2"],
        "from scratch": [*sft[1:], "algo=pretrain", f"model.tokenizer={model_folder}", "data.max_length=8"],
        "hub": [*sft, "data=gsm8k", "data.repo=REPOSITORY", "data.train=train", "data.eval=null"],
        "custom": [
            *modules.SETTINGS,
            *own,
            f"data.collator._target_={runs.module('collate')}",
            "data.collator.scale=1",
        ],
        "saving each step": [*sft, "checkpoint.every=1"],
        "tensorboard": [*sft, "logger=[tensorboard]"],
        "wandb": [*sft, "logger=[wandb]"],
        "cuda": [*cuda, "launcher=slurm", "launcher.nodes=2"],
        "small_cards": [*cuda, "hw.memory_gib=24"],
        "ssh": [*cuda, "launcher=ssh", "launcher.hosts=[a]"],
        "vllm": [*cuda, "algo=grpo", "engine=zero3", "rollout=vllm", "hw.memory_gib=20"],
    }


@pytest.fixture(scope="module")
def words_for(bases, files):
    def fill(base, *more):
        own = [word for word in bases[base] if not ("hostfile" in "".join(more) and word.startswith("launcher.hosts"))]
        return [re.sub(rf"(?<==)({'|'.join(files)})\b", lambda name: str(files[name[0]]), w) for w in (*own, *more)]

    return fill


@pytest.fixture(scope="module")
def observe(words_for, tmp_path_factory):
    """What a run did. None of it only repeats the config."""

    @functools.cache
    def run(base, *more):
        folder, seen = tmp_path_factory.mktemp("run"), {"passes": 0, "forks": 0, "wandb": None}
        fork = os.fork

        def count(kind):
            seen[kind] += 1

        def init(dir, id, config, settings, **options):
            seen["wandb"] = seen["wandb"] or options | {"name": options["name"].replace(folder.name, "")}
            raise OSError("no service")

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "fork", lambda: count("forks") or fork())
            patch.setattr(wandb, "init", init)
            with torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: count("passes")):
                try:
                    seen["result"] = runs.results(runs.here(folder, *words_for(base, *more)))
                except RunError as error:
                    assert "timeout_seconds" in str(error)
                    seen["result"] = []
        names = (str(path.relative_to(folder)) for path in folder.rglob("*"))
        return seen | {"files": sorted(name for name in names if "tfevents" not in name)}

    return run


TABLES = {"result": RESULT, "passes": PASSES, "forks": FORKS, "files": FILES, "wandb": WANDB}


@pytest.mark.parametrize(
    ("aspect", "base", "word"),
    [pytest.param(aspect, *one.values, id=one.id) for aspect, table in TABLES.items() for one in trials(table)],
)
def test_a_key_changes_a_run(aspect, base, word, observe):
    assert observe(base, word)[aspect] != observe(base)[aspect]
    if aspect != "result":
        assert observe(base, word)["result"] == [pytest.approx(row, rel=1e-3) for row in observe(base)["result"]]


@pytest.mark.parametrize("base", ["grpo", "sft", "custom", "wandb"])
def test_a_key_at_its_own_value_changes_nothing(base, observe):
    assert observe(base, "seed=0") == observe(base)


@pytest.mark.parametrize(("base", "word"), trials(DRY_RUN))
def test_a_key_changes_what_is_started(base, word, words_for, capsys):
    def shown(*more):
        preview.show(open_launcher(runs.job(*words_for(base, *more), "dry_run=true")))
        return capsys.readouterr().out

    assert shown(word) != shown()


def test_keys_of_the_hardware(sft, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(Cpu, "allow_tf32", lambda _, allowed: seen.append(allowed))
    monkeypatch.setattr(Peers, "init_process_group", lambda _, backend, device: seen.append(backend))
    runs.here(tmp_path, *sft, "train.tf32=true", "hw.backend=mpi")
    assert seen == ["mpi", False, True]
    job = runs.job("hw=cuda8", "hw.masks=[MASK]", "hw.ports=[PORT]", "hw.env.PORT=9000")
    monkeypatch.setenv("MASK", "4,5,6")
    environment.confine(job.config.hw, [1])
    assert os.environ["MASK"] == "5" and environment.additions(job, {}, 1, first_device=1)["PORT"] == "9032"


def test_keys_of_a_sweep(monkeypatch):
    config = runs.job("sweep.metric=actor/entropy", "sweep.goal=minimize").config
    assert (objective.metric(config), objective.goal(config)) == ("actor/entropy", "minimize")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    launchers = [open_launcher(runs.job("sweep.max_jobs=2")) for _ in range(8)]
    SlotPool([launcher.job for launcher in launchers]).acquire(launchers[0], contextlib.ExitStack())
    assert launchers[0].job.slots == [0, 1, 2, 3]


def test_no_key_is_left_out():
    keys = set(re.findall(r"^\| `([\w.]+)`", (runs.ROOT / "docs" / "config.md").read_text(), re.MULTILINE))
    tried = [one.id.partition("=")[0] for table in (*TABLES.values(), DRY_RUN) for one in trials(table)]
    for name, listed in ELSEWHERE.items():
        text = (runs.ROOT / "tests" / f"{name}.py").read_text()
        tried += [key for key in listed.split() if re.search(rf'"{key}[=."]', text)]
    assert not {key for key in keys if not any(f"{one}.".startswith(f"{key}.") for one in tried)} - {*CHOICES.split()}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("algo.name=grpo", "write algo=grpo"),
        ("engine.name=zero3", "write engine=zero3"),
        ("engine=ddp engine.name=zero3", "write engine=zero3"),
        ("engine.name=mine", "write engine=OPTION"),
        ("algo=grpo algo.name=dapo", "write algo=dapo"),
        ("launcher.name=slurm", "write launcher=slurm"),
        ("rollout.name=vllm", "write rollout=vllm"),
        ("algo.options.scale=2", "without an algo._target_ of your own"),
        ("model.shape.hidden_size=8", "without model.path=''"),
        ("algo=pretrain model.path=there model.shape.hidden_size=8", "without model.path=''"),
        (f"data=file data.train={runs.ROOT}/README.md data.subset=main", "without data from the hub"),
        ("CUSTOM model.blocks=[Block]", "without engine=zero3 or mesh"),
        ("CUSTOM hw.memory_gib=8", "no effect under algo=custom"),
        ("engine=zero3 engine.tp=2 algo=sft", "without engine=mesh"),
        ("engine=mesh engine.offload=true", "without engine=zero1"),
        ("algo=ppo algo.baseline=leave-one-out", "no effect under algo=ppo"),
        ("algo=pretrain data.system_prompt=a", "no effect under algo=pretrain"),
    ],
)
def test_a_key_that_does_not_apply_is_refused(words, message):
    words = words.replace("CUSTOM", "algo=custom model.module._target_=a.B data.dataset._target_=a.C")
    with pytest.raises(ConfigError, match=message):
        runs.job(*words.split())


def test_a_key_that_is_read_in_vain_gets_a_notice(sft, tmp_path):
    assert runs.job("algo.clip_high=0.3").notes["no effect"].startswith("algo.clip_high with one update a step")
    assert runs.job("slurm.partition=gpu").notes["no effect"] == "slurm.partition without launcher=slurm"
    assert "no effect" not in runs.job("algo.clip_high=0.3", "train.mini_batch_size=4").notes
    with pytest.raises(ConfigError, match="enable_thinkng would have no effect"):
        runs.here(tmp_path, *sft, "data.chat_template_kwargs.enable_thinkng=false")
