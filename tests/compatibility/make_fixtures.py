"""Makes the archive of what a release stores: `python tests/compatibility/make_fixtures.py COMMIT VERSION`.

The release's own command writes every stored file, in a few minutes. Beside them, `expected/` has what the release
reaches when nothing stops it. The only edit is that paths and the host's name give way to placeholders.
"""

import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import placeholders

HERE = Path(__file__).resolve().parent

# With a large epsilon the update follows the gradient's size, and not the sign of its rounding errors.
COMMON = "hw=cpu train.precision=fp32 optim.lr=1e-2 optim.eps=1e-3 train.batch_size=3 checkpoint.every=2 logger=[]"
FOUR_STEPS = f"{COMMON} train.steps=4 optim.schedule=cosine optim.min_lr=5e-3"
ROWS = "model.path=model data=file data.train=rows.jsonl data.eval=held_out.jsonl"
# Evaluation draws its responses too, since only then can `assert_far_from_ties` vouch for them.
SAMPLING = f"{ROWS} rollout.samples=4 rollout.max_new_tokens=5 rollout.dump=true eval.samples=2"
RL = f"{FOUR_STEPS} {SAMPLING} reward=python reward.function=reward.py:is_even"
MIX = "reward=mix reward.parts.even.function=reward.py:is_even reward.parts.length.function=reward.py:length"
CUSTOM = (
    "algo=custom model.module._target_=network.py:Network data.dataset._target_=network.py:Points "
    "data.eval_dataset._target_=network.py:Points train.batch_size=8 train.micro_rows=4"
)
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}
SHAPE = " ".join(f"model.shape.{key}={value}" for key, value in SIZES.items())
PRETRAIN = f"{FOUR_STEPS} algo=pretrain data=megatron data.train=corpus/train data.max_length=8 hw.peak_tflops=1"
HUB = "algo=sft model.path=tiny/model data=file data.train=tiny/rows"

# By their folders, the runs that a signal has stopped after step 2.
STOPPED = {
    # With two samples many groups are dropped, so the place in the data does not follow from the step.
    "dapo": f"{RL} algo=dapo rollout.samples=2 train.mini_batch_size=2",
    "grpo": f"{RL} algo=grpo algo.kl_coef=0.1 eval.every=2",
    "gspo": f"{FOUR_STEPS} {SAMPLING} {MIX} algo=gspo algo.epochs_per_rollout=2",
    "ppo": f"{RL} algo=ppo algo.kl_coef=0.1 algo.kl_target=1 algo.kl_horizon=12 algo.critic_lr=1e-2",
    "sft": f"{FOUR_STEPS} algo=sft model.path=model data=file data.train=[2,rows.jsonl,1,chats.jsonl] "
    "data.split=80,20 optim.weight_decay=0.1 logger=[tensorboard]",
    "pretrain": f"{PRETRAIN} data.eval=corpus/eval model.tokenizer=corpus/tokenizer {SHAPE}",
    "custom": f"{FOUR_STEPS} {CUSTOM}",
    "moments_8bit": f"{FOUR_STEPS} {CUSTOM} model.module.width=1024 optim=adamw_8bit",
    "lora": f"{RL} algo=ppo algo.critic_lr=1e-2 model.lora.init=adapter",
    # The template closes a turn with a token that is no EOS.
    "lora_chat": f"{FOUR_STEPS} algo=sft model.path=model data=file data.train=chats.jsonl "
    "data.chat_template=closing.jinja model.lora.rank=2",
    # Ten rows in batches of three, so that the last batch wraps round.
    "epochs": f"{COMMON} {ROWS} algo=sft train.epochs=1 eval.every=2 optim.schedule=cosine optim.min_lr=5e-3",
    "prepared": f"{FOUR_STEPS} {HUB}",
}
SWEPT = {"sweep/0": f"{RL} algo=dr_grpo", "sweep/1": f"{RL} algo=rloo"}
SWEEP = f"-m {RL} algo=dr_grpo,rloo sweep.metric=eval/reward sweep.max_jobs=1 output_dir=sweep"
STUDY = (
    f"-m hydra/sweeper=optuna hydra.sweeper.storage=sqlite:///study.db hydra.sweeper.study_name=rates {RL} "
    "hydra.sweeper.n_trials=2 optim.lr=interval(0.1,0.9) sweep.metric=eval/reward launcher._target_=launcher.py:Pretend"
)
FINISHED = f"{COMMON} {ROWS} algo=sft model.lora.rank=2 model.lora.merge=true"
QUEUED = f"{RL} algo=grpo train.steps=2 logger=[tensorboard]"
# Runs that the tests start anew, on what the release has stored or its manual has shown.
NEW = {
    "new/adapter": f"{FOUR_STEPS} {ROWS} algo=sft model.lora.init=finished/final",
    "new/merged": f"{FOUR_STEPS} {ROWS} algo=sft model.path=finished/final/merged",
    "new/corpus": f"{PRETRAIN} data.split=[80,20] model.path=model",
    "new/environment": f"{RL} algo=grpo rollout.environment=environment.py:reply rollout.max_new_tokens=12",
    "new/extending": f"{RL} algo=grpo algo._target_=restless.py:Restless algo.options.pull=0.01",
}


def write_inputs(release):
    """Write what a user would bring: a minute model, rows, and code."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    from tests.support import tiny

    torch.manual_seed(0)
    tokens = {"vocab_size": tiny.VOCABULARY, "eos_token_id": tiny.EOS, "bos_token_id": None}
    config = LlamaConfig(**SIZES, **tokens, initializer_range=0.3, tie_word_embeddings=True)
    AutoModelForCausalLM.from_config(config).save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    Path("closing.jinja").write_text(tiny.TEMPLATE.replace("<eos>", "<stop>"))

    rows = [{"question": f"{'1' * (n % 3 + 1)}+{n}?", "answer": str(n)} for n in range(13)]
    tiny.write_rows(Path("rows.jsonl"), rows[:10])
    tiny.write_rows(Path("held_out.jsonl"), rows[10:])
    chats = [[{"role": "user", "content": q["question"]}, {"role": "assistant", "content": q["answer"]}] for q in rows]
    tiny.write_rows(Path("chats.jsonl"), [{"messages": messages} for messages in chats])
    texts = [{"text": f"add {n}+{n * n}"} for n in range(44)]
    tiny.write_rows(Path("texts.jsonl"), texts[:40])
    tiny.write_rows(Path("held_out_texts.jsonl"), texts[40:])

    for path in (HERE / "user").glob("*.py"):
        shutil.copy(path, path.name)
    example = re.search(r"```python\n(.*?)```", (release / "docs/extending.md").read_text(), re.DOTALL)
    Path("restless.py").write_text(example[1])


def fill_hub_cache():
    """Put the model and the rows where the hub's clients, which are offline, find `tiny/model` and `tiny/rows`."""
    import datasets

    repository, commit = Path("hf/hub/models--tiny--model"), "1" * 40
    shutil.copytree("model", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    Path("rows").mkdir()
    shutil.copy("rows.jsonl", "rows/train.jsonl")
    datasets.load_dataset("rows")
    Path("hf/datasets/rows").rename("hf/datasets/tiny___rows")
    shutil.rmtree("rows")


def command(line, status=0, **variables):
    print(line, flush=True)
    argv = [sys.executable, "-m", "trainers", *line.split()]
    result = subprocess.run(argv, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr


def store_starting_points():
    command(f"{FINISHED} train.steps=2 output_dir=finished")
    command(f"{COMMON} {CUSTOM} train.epochs=1 output_dir=finished_epoch")
    # A checkpoint knows its adapter by content, so that one must hold no placeholder. It is as if from another machine.
    Path("adapter").mkdir()
    for path in filter(Path.is_file, Path("finished/final").iterdir()):
        content = placeholders.replace(path.name, path.read_bytes(), {str(Path.cwd()): "/elsewhere"})
        Path("adapter", path.name).write_bytes(content)
    texts = "data.train=texts.jsonl data.eval=held_out_texts.jsonl"
    command(f"tokenize {texts} model.tokenizer=model output_dir=corpus")
    command(f"prepare {HUB}")
    # From here on, only the pins lead to the files.
    shutil.rmtree("hf/hub/models--tiny--model/refs")
    shutil.rmtree("hf/datasets")


def store_run(name):
    # A signal in an evaluation leaves the step's metrics in the checkpoint, for the next start to report.
    point = "the evaluation after step 2" if name == "grpo" else "checkpoints/step-2"
    command(f"{STOPPED[name]} output_dir={name}", status=130, STOP_AT=point)
    assert [path.name for path in Path(name, "checkpoints").iterdir()] == ["step-2"]


def store_sweeps():
    command(SWEEP, STOP_AT="checkpoints/step-2")
    command(f"{STUDY} output_dir=search")
    Path("commands.json").write_text(json.dumps({"sweep": SWEEP.split(), "study": STUDY.split()}))


def store_queued_job():
    with tempfile.TemporaryDirectory() as programs:
        sbatch = Path(programs, "sbatch")
        sbatch.write_text("#!/bin/sh\necho 7\n")
        sbatch.chmod(0o755)
        line = f"{QUEUED} launcher=slurm launcher.detach=true output_dir=queued"
        command(line, PATH=f"{programs}:{os.environ['PATH']}")


def unbroken(line):
    """Return the metrics, the sampled ids and the weights of a run that nothing stops.

    The last batch of an epoch wraps round in 0.1.0, and in no later release. So that step is taken again, with only the
    one row that is left.
    """
    from tests.support import runs

    with tempfile.TemporaryDirectory() as name:
        folder = runs.here(Path(name), *line.split(), "checkpoint.every=1")
        if "train.epochs=1" in line and runs.metrics(folder)[-1]["epoch"] > 1:
            shutil.rmtree(folder / "checkpoints/step-4")
            runs.here(folder, *line.replace("train.epochs=1", "train.steps=4").split(), "train.batch_size=1")
        ids = [[sample["response_ids"] for sample in step] for step in runs.rollouts(folder)]
        weights = {name: tensor.clone() for name, tensor in runs.weights(folder).items()}
        return runs.metrics(folder), ids, weights


def assert_far_from_ties(line, metrics, ids, weights):
    """Move the logits by far more than another CPU's rounding would, and see that no draw or clip changes."""
    import torch

    for temperature in (0.99995, 1.00005):
        other_metrics, other_ids, other_weights = unbroken(f"{line} rollout.temperature={temperature}")
        assert other_ids == ids, f"Choose another seed for {line}"
        for row, other in zip(metrics, other_metrics, strict=True):
            for name in ("eval/reward", "sampling/score", "actor/pg_clipfrac", "critic/vf_clipfrac"):
                assert abs(row.get(name, 0) - other.get(name, 0)) < 1e-6, f"Choose another seed for {line}"
        torch.testing.assert_close(other_weights, weights, atol=1e-4, rtol=0)


def write_expected(name, line):
    from safetensors.torch import save_file

    metrics, ids, weights = unbroken(line)
    assert all(row["grad_norm"] > 0 for row in metrics if row["step"]), f"A step of {name} trains nothing."
    if ids:
        assert_far_from_ties(line, metrics, ids, weights)
    folder = Path("expected", name)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "run.json").write_text(json.dumps({"words": line.split(), "metrics": metrics, "response_ids": ids}))
    save_file(weights, folder / "weights.safetensors")


def pack(archive):
    """Archive the working folder, with nothing in it that tells of this machine."""
    host = socket.gethostname()
    paths_here = {str(Path.cwd()): placeholders.WORK, sys.executable: placeholders.PYTHON}
    disposable = re.compile(r"__pycache__|^cache/(?!pins|hub)|^(cache|hf)/.*\.lock$|^outputs/")
    # Files with one name are much alike, and compress best side by side.
    paths = sorted((path for path in Path().rglob("*") if path.is_file()), key=lambda path: (path.name, path))
    with tarfile.open(archive, "w:xz", preset=9) as tar:
        for path in paths:
            if disposable.search(str(path)):
                continue
            content = placeholders.replace(path.name, path.read_bytes(), paths_here)
            for folder in (Path.cwd().parent, sys.prefix, HERE):
                assert str(folder).encode() not in content, f"{path} names {folder}."
            assert not re.search(rf"[ ./@'\"]{re.escape(host)}[ .:'\"]".encode(), content), f"{path} names the host."
            member = tarfile.TarInfo(str(path).replace(f".{host}.", ".HOST."))  # TensorBoard names its files so.
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def enter(release, work):
    """Have this process and its children run the release, in `work`, with no network and no user's settings."""
    os.chdir(work)
    sys.path.insert(0, str(release))
    os.environ.update(PYTHONPATH=f"{release}:{HERE / 'stop'}", OMP_NUM_THREADS="1", TRAINERS_SITE=os.devnull)
    os.environ.update(TRAINERS_CACHE=str(work / "cache"), HF_HOME=str(work / "hf"), HF_HUB_OFFLINE="1")


def main(commit, version):
    source = subprocess.run(["git", "archive", commit], cwd=HERE.parents[1], capture_output=True, check=True).stdout
    with tempfile.TemporaryDirectory() as root:
        release, work = Path(root, "release"), Path(root, "work")
        with tarfile.open(fileobj=io.BytesIO(source)) as tar:
            tar.extractall(release, filter="data")
        work.mkdir()
        enter(release, work)
        write_inputs(release)
        fill_hub_cache()
        store_starting_points()
        for name, line in (STOPPED | SWEPT | NEW | {"finished": f"{FINISHED} train.steps=4", "queued": QUEUED}).items():
            write_expected(name, line)
        for name in STOPPED:
            store_run(name)
        store_sweeps()
        store_queued_job()
        pack(HERE / f"{version}.tar.xz")


if __name__ == "__main__":
    main(*sys.argv[1:])
