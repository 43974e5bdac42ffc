"""The manual's commands, code and links."""

import contextlib
import functools
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from docs import reference
from tests.support import inline, reopened, runs, seeing, tiny
from trainers.commands import evaluate, preview, tokenize
from trainers.config.groups import groups
from trainers.engines.base import Engine
from trainers.rollout.base import Response

PAGES = [runs.ROOT / "README.md", *sorted((runs.ROOT / "docs").glob("*.md"))]
TRAINERS = ("python", "-m", "trainers")
VERBS = ("resume", "evaluate", "export", "report")
# These install, build or measure, or need a platform.
BY_HAND = ("make ", "pip ", "torchrun ", "python -m venv ", "python bundle/", "python -m benchmarks")


def lines_of(script):
    words = (tuple(shlex.split(line, comments=True)) for line in script.replace("\\\n", " ").splitlines())
    return [line for line in words if line]


def shell_lines(page):
    return lines_of("\n".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)))


def code(page):
    return re.findall(r"```python\n(.*?)```", (runs.ROOT / page).read_text(), re.DOTALL)


def is_on_a_run(words):
    return len(words) > 1 and words[0] in VERBS and "=" not in words[1]


def needs_a_cluster(words):
    return any(re.match(r"hw=(cuda|rocm|dtk|ascend)|launcher=", word) for word in words)


LINES = list(dict.fromkeys(line for page in PAGES for line in shell_lines(page)))
ALL = [line[3:] for line in LINES if line[:3] == TRAINERS]
ON_A_RUN = [words for words in ALL if is_on_a_run(words)]
WITH_FLAGS = [words for words in ALL if any(word.startswith("-") for word in words)]
(ON_PODS,) = (words for words in ALL if "launcher._target_=pods.py:Pods" in words)
SINGLE_RUNS = [words for words in ALL if words not in [*WITH_FLAGS, *ON_A_RUN, ON_PODS]]


def test_no_line_is_of_a_kind_that_nothing_here_runs():
    known = ("python -m trainers", "python examples/", "sh examples/", *BY_HAND)
    assert [line for line in map(" ".join, LINES) if not line.startswith(known)] == []


@pytest.mark.parametrize("words", SINGLE_RUNS, ids=" ".join)
def test_each_command_is_valid(words):
    assert runs.previewed(*words)


@pytest.mark.launch
@pytest.mark.parametrize("words", WITH_FLAGS, ids=" ".join)
def test_each_command_with_flags_has_a_dry_run(words, tmp_path):
    result = runs.command(*words, "dry_run=true", f"output_dir={tmp_path}/run", cwd=runs.ROOT)
    assert result.returncode == 0 and ("-m trainers.worker" in result.stdout or "--help" in words), result.stderr


def test_the_commands_on_a_run(small, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    words = [runs.HELD_OUT, "algo=grpo", "train.steps=16", "algo.max_cut_steps=0", "checkpoint.keep=9"]
    runs.here("outputs/mine", *small, *words, "rollout.max_new_tokens=2")
    for words in ON_A_RUN:
        shutil.rmtree("my-model", ignore_errors=True)
        if words[0] == "report":
            assert "error" not in inline.command(monkeypatch, capsys, *words)
        elif any(word.startswith(("hub=", "dry_run=")) for word in words):
            reopened.job(*words)
        else:
            reopened.here(*words)
    assert runs.summary(tmp_path / "outputs/slower")["steps"] == 32 and (tmp_path / "both.html").exists()


class Reader:
    """Types a page's commands in an empty folder, with tiny models in place of the hub's, and for a single step."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self.monkeypatch = monkeypatch
        self.count = 0
        self.model = folder / "tiny"
        tokenizer = tiny.tokenizer()
        tokenizer.add_tokens([chr(number) for number in (10, *range(32, 127))])  # The examples are in English.
        tiny.model(vocab_size=len(tokenizer)).save_pretrained(self.model)
        tokenizer.save_pretrained(self.model)
        self.write_inputs()

    def write_inputs(self):
        """Write the files that the manual takes a reader to have."""
        folder = self.folder
        (folder / "examples").symlink_to(runs.ROOT / "examples")
        sums = [{"question": f"{n}+{n}?", "answer": str(2 * n), "data_source": f"source{n % 2}"} for n in range(40)]
        tiny.write_repository(folder / "gsm8k", {"train": sums[:30], "test": sums[30:]})
        chats = [[{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": str(n)}] for n in range(40)]
        files = {
            "train": sums[:30],
            "aime": sums[30:35],
            "gsm8k_test": sums[35:],
            "chats": [{"messages": chat} for chat in chats],
            "pairs": [{"prompt": f"{n}?", "chosen": str(n), "rejected": "a"} for n in range(40)],
            "labels": [{"prompt": f"{n}?", "completion": str(n), "label": n % 2 == 0} for n in range(40)],
        }
        for name, rows in files.items():
            tiny.write_rows(folder / f"{name}.jsonl", rows)
        for name in ("chats.csv", "test.csv"):
            (folder / name).write_text("question,answer\n1+1?,2\n2+2?,4\n")
        (folder / "texts").mkdir()
        tiny.write_rows(folder / "texts/a.jsonl", [{"text": f"add {n} and {n} " * 4} for n in range(2000)])
        tiny.save_classifier(folder / "my/judge")

    def type(self, line):
        if line[0] == "sh":
            script = (runs.ROOT / line[1]).read_text().replace("$out", "outputs/desk")
            for inner in lines_of(script):
                self.type(inner)
        elif line[:3] == TRAINERS:
            words = line[3:]
            if not (needs_a_cluster(words) or is_on_a_run(words) or words in WITH_FLAGS):
                self.run(*words)
        elif line[0] == "python" and line[1].startswith("examples/"):
            self.monkeypatch.setattr(sys, "argv", list(line[1:]))
            runpy.run_path(line[1], run_name="__main__")

    def run(self, *words):
        self.count += 1
        folder = runs.composed(*words).output_dir or f"outputs/{self.count}"
        commands = {"evaluate": evaluate, "preview": preview, "tokenize": tokenize}
        if words and words[0] in commands:
            runs.call(commands[words[0]], folder, *self.scaled_down(words)[1:])
        else:
            assert runs.summary(runs.here(self.folder / folder, *self.scaled_down(words)))["status"] == "finished"

    def scaled_down(self, words):
        config = runs.job(*words).config
        words = [re.sub(r"(HuggingFaceTB/SmolLM2|Qwen/Qwen3).*", str(self.model), word) for word in words]
        if any("SmolVLM" in word for word in words):
            words.append(f"model.path={seeing.save(self.folder / 'seeing', 'smolvlm')}")
        elif config.command != "tokenize" and "SmolLM2" in config.model.path and not config.model.lora.init:
            words.append(f"model.path={self.model}")
        elif config.model.shape and not config.model.path:
            words += ["model=llama_tiny", f"model.tokenizer={self.model}"]
        if config.data.repo:
            words.append(f"data.repo={self.folder}/gsm8k")
        if config.command != "train":
            return words

        words += ["train.tokens=64" if config.train.tokens else "train.steps=1", "train.batch_size=2", "logger=[]"]
        if config.has_held_out:
            words.append("eval.max_rows=2")
        if config.algo.needs.rows == "documents":
            words.append(f"data.max_length={32 if config.train.stage_from else 16}")
        if config.algo.needs.sampler:  # A random model earns no reward, so the entropy gives it a gradient.
            words += ["rollout.max_new_tokens=6", "algo.entropy_coef=0.01", "algo.dynamic_sampling=false"]
        return words


# What a page takes the reader to have run before.
BEFORE = {
    "algorithms.md": """
        python -m trainers tokenize data.train=texts/ model.tokenizer=Qwen/Qwen3-8B output_dir=code
        python -m trainers tokenize data.train=texts/ model.tokenizer=Qwen/Qwen3-8B output_dir=books
    """,
    "evaluation.md": """
        python -m trainers algo=sft output_dir=outputs/mine
        python -m trainers algo=sft model.lora.rank=4 output_dir=outputs/sft
    """,
    "preferences.md": "python -m trainers algo=sft output_dir=outputs/sft",
}
OWN_TESTS = ("extending.md", "models.md", "runs.md")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if shell_lines(page) and page.name not in OWN_TESTS], ids=lambda page: page.name
)
def test_each_pages_commands_run_in_their_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reader = Reader(tmp_path, monkeypatch)
    for line in lines_of(textwrap.dedent(BEFORE.get(page.name, ""))):
        reader.type(line)
    for line in shell_lines(page):
        if "output_dir=outputs/reviews" not in line:  # It has a test of its own.
            reader.type(tuple(word.replace("checkpoints/step-16", "checkpoints/step-1") for word in line))
    if page.name == "preferences.md":
        exec(*code("docs/preferences.md"))


@pytest.mark.slow
def test_the_variants_and_the_code_of_the_page_on_agents(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reader = Reader(tmp_path, monkeypatch)
    lines = shell_lines(runs.ROOT / "docs/agents.md")[:3]
    in_place_of_the_tool = {
        "examples/calculator/tool.py": "examples/retrieval/atlas.py",
        "rollout.tools=[examples/retrieval/atlas.py:multiply]": "rollout.environment=examples/retrieval/atlas.py:Atlas",
    }
    for line in lines:
        for old, new in in_place_of_the_tool.items():
            line = tuple(word.replace(old, new) for word in line)
        reader.type(line)

    (tmp_path / "mine.py").write_text("\n".join(code("docs/agents.md")))
    rows = [{"question": f"What is {n} * 2?", "answer": str(2 * n), "target": n} for n in range(4)]
    tiny.write_rows(tmp_path / "rows.jsonl", rows)
    words = ["algo=grpo", "model.path=outputs/calculator/sft/final", "data=file", "data.train=rows.jsonl"]
    reader.run(*words, "rollout.tools=[mine.py:multiply]")
    reader.run(*words, "rollout.environment=mine.py:Counter")
    calculator = ["data.train=outputs/calculator/data/rl.jsonl", "rollout.agent=examples/calculator/tool.py:agent"]
    reader.run(*words, *calculator)
    own_loop = [*reader.scaled_down([*words, "rollout.agent=mine.py:agent"]), "rollout.max_new_tokens=1800"]
    (row,) = runs.metrics(runs.here(tmp_path / "own", *own_loop))
    assert row["rollout/turns"] == 2


def test_the_table_of_groups_has_every_option():
    page = (runs.ROOT / "docs/running.md").read_text()
    listed = dict(re.findall(r"^\| \[`(\w+)`\]\S+ \| (.*) \|", page, re.MULTILINE))
    assert listed.keys() == groups().keys()
    for group in listed.keys() - {"experiment", "model"}:  # Other pages list the recipes and the Llama presets.
        default, *others = re.findall(r"`\[?(\w+)\]?`", listed[group])
        assert [default, *sorted(others)] == groups()[group]


def test_the_readmes_own_data(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    reward, use = code("README.md")
    (tmp_path / "my.py").write_text(reward)
    (tmp_path / "reviews.csv").write_text("review,label\n" + "".join(f"{n}?,{n % 2}\n" for n in range(20)))
    (words,) = (words for words in ALL if "output_dir=outputs/reviews" in words)
    rows = runs.metrics(runs.here(tmp_path / "outputs/reviews", *words, f"model.path={model_folder}", "logger=[]"))
    assert len(rows) == 9 and "eval/accuracy" in rows[-1] and rows[1]["grad_norm"] > 0
    exec(use)
    assert "'role': 'assistant'" in capsys.readouterr().out


def test_the_config_reference_is_the_schemas_and_explains_every_key():
    page = (runs.ROOT / "docs" / "config.md").read_text()
    assert page == reference.page(), "Run `make docs`."
    assert all(line.split("|")[3].strip() for line in page.splitlines() if line.startswith("| `"))


@pytest.mark.parametrize("page", [*PAGES, *runs.ROOT.glob("C*.md")], ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", ["docs/models.md", "CHANGELOG.md"])
def test_the_commands_that_copy_an_adapter_take_its_linked_base(page, tmp_path):
    (tmp_path / "weights").write_text("base")
    (tmp_path / "final/base").mkdir(parents=True)
    (tmp_path / "final/base/weights").symlink_to(tmp_path / "weights")
    named = map(str.split, re.findall(r"`((?:cp|rsync) -\w+)`", (runs.ROOT / page).read_text()))
    installed = [words for words in named if shutil.which(words[0])]
    assert installed
    for words in installed:
        subprocess.run([*words, "final/", words[0]], cwd=tmp_path, check=True)
        copy = tmp_path / words[0] / "base/weights"
        assert copy.read_text() == "base" and not copy.is_symlink()


def test_the_algorithm_of_the_page_on_extending(small, tmp_path):
    (tmp_path / "restless.py").write_text(code("docs/extending.md")[0])
    words = [*small, "algo=grpo", "train.steps=1"]
    (plain,) = runs.metrics(runs.here(tmp_path / "plain", *words))
    mine = [f"algo._target_={tmp_path}/restless.py:Restless", "algo.options.pull=0.01"]
    (own,) = runs.metrics(runs.here(tmp_path / "own", *words, *mine))
    assert own["actor/likelihood"] < -1 and own["loss"] == pytest.approx(
        plain["loss"] + 0.01 * own["actor/likelihood"], abs=1e-6
    )


def test_the_pipeline_from_sft_to_dapo(model_folder, rows_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    repository = tiny.write_repository(tmp_path / "gsm8k", dict.fromkeys(["train", "test"], runs.lines(rows_file)))
    scaled = [f"model.path={model_folder}", f"data.repo={repository}", "train.steps=2"]
    sft, dapo = (words for words in ALL if {"output_dir=outputs/sft", "output_dir=outputs/dapo"} & set(words))
    runs.here(tmp_path / "outputs/sft", *sft, *scaled)
    rows = runs.metrics(runs.here(tmp_path / "outputs/dapo", *dapo, *scaled))
    assert rows[1]["actor/kl_loss"] == 0 and rows[1]["grad_norm"] > 0
    assert AutoModelForCausalLM.from_pretrained("outputs/dapo/final").peft_config["default"].r == 16
    assert not hasattr(AutoModelForCausalLM.from_pretrained("outputs/dapo/final/merged"), "peft_config")


def test_the_loss_and_the_advantage_of_the_page_on_extending(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(code("docs/extending.md")[1])
    (words,) = (words for words in ALL if "algo.policy_loss=mine.py:gated" in words)
    (own,) = runs.metrics(runs.here(tmp_path / "own", *small, *words, "train.steps=1"))
    # At a ratio of 1, the gate has the slope of the clipped loss.
    clipped = [word for word in words if not word.startswith(("algo.policy_loss", "algo.options"))]
    (plain,) = runs.metrics(runs.here(tmp_path / "plain", *small, *clipped, "train.steps=1"))
    assert own["grad_norm"] == pytest.approx(plain["grad_norm"]) and own["grad_norm"] > 0


class StockSampler:
    """A greedy sampler that relies only on what docs/extending.md says."""

    keeps_own_weights = True

    def __init__(self, config, device):
        pass

    @contextlib.contextmanager
    def serve(self, model, on_progress):
        stock = AutoModelForCausalLM.from_pretrained(model.folder)
        stock.load_state_dict(dict(model.weights()), strict=False)
        yield functools.partial(self.generate, stock, on_progress)

    def generate(self, stock, on_progress, requests, sampling, queue):
        for index in iter(lambda: queue.take(0), None):
            on_progress()
            yield index, [self.respond(stock, requests[index].prompt_ids.tolist(), sampling)] * sampling.samples

    @torch.no_grad()
    def respond(self, stock, prompt, sampling):
        ids, log_probs = [], []
        while len(ids) < sampling.max_new_tokens and not set(ids) & sampling.stop_ids:
            logits = stock(torch.tensor([prompt + ids])).logits[0, -1]
            ids.append(int(logits.argmax()))
            log_probs.append(float((logits / (sampling.temperature or 1)).log_softmax(-1).max()))
        return Response(np.array(ids), np.array(log_probs), truncated=ids[-1] not in sampling.stop_ids)


class PlainEngine(Engine):
    """An engine for one rank and SGD that relies only on what docs/extending.md says."""

    def __init__(self, config, device, peers, roles):
        super().__init__(config, device, peers, roles)
        self.models = {name: role.build().load() for name, role in roles.items()}

    def update(self, update, lr):
        model = self.models[update.role]
        model.zero_grad()
        totals = {}
        for pack in model.split(update.samples, self.config.train.micro_tokens):
            loss, metrics = update.loss(model(pack), pack)
            loss.backward()
            for name, value in {"loss": loss, **metrics}.items():
                totals[name] = totals.get(name, 0.0) + value.item()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), self.config.optim.max_grad_norm)
        torch.optim.SGD(model.parameters(), lr).step()
        return totals | {"grad_norm": norm.item()}

    @torch.no_grad()
    def infer(self, role, samples):
        model = self.models[role]
        for pack in model.split(samples, self.config.train.micro_tokens):
            yield pack, model(pack)

    def whole_model(self, role):
        return contextlib.nullcontext(self.models[role])

    def state(self, role):
        return (("weight", name, weight.detach()) for name, weight in self.models[role].named_weights())

    def load_state(self, role, read):
        for name, weight in self.models[role].named_weights():
            weight.data.copy_(read(name)["weight"])


def test_a_sampler_that_follows_the_contract(small, tmp_path):
    words = [*small, "algo=grpo", "algo.entropy_coef=0.1", "rollout.top_k=1", "train.steps=2", runs.HELD_OUT]
    own = runs.here(tmp_path / "own", *words, f"rollout._target_={__file__}:StockSampler")
    runs.assert_same(own, runs.here(tmp_path / "built-in", *words))


def test_an_engine_that_follows_the_contract(small, tmp_path):
    words = [*(word for word in small if "optim.eps" not in word), "algo=grpo", "optim._target_=torch.optim.SGD"]
    own = [*words, "engine=ddp", f"engine._target_={__file__}:PlainEngine"]
    runs.here(tmp_path / "own", *own, "train.steps=2")
    runs.assert_same(runs.here(tmp_path / "own", *own), runs.here(tmp_path / "built-in", *words))


# It stands in for `kubectl exec`, which gives a program none of the caller's variables and starts it in another folder.
KUBECTL = """#!/bin/bash
[ "$1 $2 $4" = "exec --stdin --" ] || exit 1
[[ $3 = pod[12] ]] || { echo "pods \\"$3\\" not found" >&2; exit 1; }
cd / && exec env -i PATH=/usr/bin:/bin POD_NAME="$3" "${@:5}"
"""


@pytest.mark.launch
def test_a_launcher_that_follows_the_contract(small, tmp_path):
    (pods,) = (block for block in code("docs/extending.md") if "class Pods" in block)
    (tmp_path / "pods.py").write_text(pods)
    (tmp_path / "kubectl").write_text(KUBECTL)
    (tmp_path / "kubectl").chmod(0o755)

    def command(*more):
        words = [*ON_PODS, *small, *more, "output_dir=own"]
        return runs.command(*words, cwd=tmp_path, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})

    assert "kubectl exec --stdin pod2 -- bash -s" in command("dry_run=true").stdout
    on_loopback = ["hw=cpu", "hw.interface=lo"]
    assert 'Cannot start on pod3: pods "pod3" not found' in runs.mistake(command(*on_loopback, "launcher.hosts=[pod3]"))
    result = command(*on_loopback)
    assert result.returncode == 0 and "pod2: 1 x cpu" in result.stdout, result.stderr
    assert [row["world_size"] for row in runs.metrics(tmp_path / "own")] == [2, 2, 2]
    runs.assert_same(tmp_path / "own", runs.here(tmp_path / "built-in", *small))
