"""Tools and partial rollouts: python -m benchmarks.agents FOLDER. See docs/performance.md."""

import argparse
import dataclasses
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from transformers.utils import get_json_schema

from benchmarks import library, long_tail, markdown, rewards, runs
from benchmarks.comparison import try_trl_settings
from benchmarks.workloads import MODEL, Workload

STEP_TOKENS = 64
# Prompts in a step, ranks, and sequences at once on each. The last is the layout in which idle time is measured.
LAYOUTS = [(16, 1, 256), (16, 2, 256), (64, 2, 256), (64, 2, 16)]


def waits(folder: Path) -> Iterator[str]:
    """Yield a table of a rollout's time with instant tools and with slow ones. The weights and samples are the same."""
    work = dataclasses.replace(_tool_workload(folder), steps=3, lr=0.0, reward="one_group_in_eight")
    results: dict[str, list[runs.Run]] = {"read": [], "read_slowly": []}
    for tool in ("read", "read_slowly", "read_slowly", "read"):
        results[tool].append(runs.run_ours(dataclasses.replace(work, tool=tool), folder))
    yield markdown.header("Tool", "Calls a step", "Seconds of a rollout", "Seconds of the calls in turn")
    for tool, tool_runs in results.items():
        steps = [step for run in tool_runs for step in run.steps[runs.AFTER_WARM_UP]]
        calls = fmean(step["tools/calls"] for step in steps)
        in_turn = calls * library.WAIT_SECONDS if tool == "read_slowly" else 0
        seconds = fmean(step["timing/rollout"] for step in steps)
        yield markdown.row(tool, f"{calls:.0f}", f"{seconds:.2f}", f"{in_turn:.0f}")


def trl(folder: Path) -> Iterator[str]:
    """Yield a table of a whole step's time here and under TRL, with instant tools."""
    work = _tool_workload(folder)
    speeds = try_trl_settings(work, folder)
    best = max(speeds, key=speeds.__getitem__)
    before = runs.run_ours(work, folder)
    peer = runs.run_trl(work, folder, best)
    yield markdown.header("Trainer", "Seconds a step", "Calls a step", "Peak GiB")
    for name, its_runs in (("ours", [before, runs.run_ours(work, folder)]), (f"TRL: {best}", [peer])):
        steps = [step for run in its_runs for step in run.steps[runs.AFTER_WARM_UP]]
        seconds, calls = (fmean(step[metric] for step in steps) for metric in ("timing/all", "tools/calls"))
        yield markdown.row(name, f"{seconds:.1f}", f"{calls:.0f}", f"{max(run.peak_gib for run in its_runs):.2f}")


def partial(folder: Path) -> Iterator[str]:
    """Yield a table of the tokens that are trained in a second, where response lengths have a heavy tail."""
    model, prompts = long_tail.make(folder / "long-tail", width=256)
    overrides = [f"model.path={model}", "data=file", f"data.train={prompts}", "algo=dr_grpo", "optim.lr=0", "hw=cpu"]
    overrides += ["reward=python", f"reward.function={rewards.__file__}:distinct", "logger=[]", "checkpoint.every=0"]
    overrides += ["rollout.samples=4", "rollout.max_new_tokens=512", "train.steps=28"]
    steady = slice(512 // STEP_TOKENS, None)  # By then as many long responses end in a step as begin.
    yield markdown.header("Prompts", "Ranks", "Sequences at once", "Tokens/s: whole", "partial", "Ratio", "Staleness")
    for batch_size, ranks, sequences in LAYOUTS:
        layout = [f"train.batch_size={batch_size}", f"hw.devices={ranks}", f"rollout.max_sequences={sequences}"]
        whole, cut = (
            runs.train(setting, *overrides, *layout, setting)
            for setting in ("rollout.step_tokens=null", f"rollout.step_tokens={STEP_TOKENS}")
        )
        before, after = (runs.tokens_per_second([run], steady) for run in (whole, cut))
        staleness = fmean(step["rollout/staleness"] for step in cut.steps[steady])
        cells = [f"{before:,.0f}", f"{after:,.0f}", f"{after / before:.2f}x", f"{staleness:.1f}"]
        yield markdown.row(batch_size, ranks, sequences, *cells)


def _tool_workload(folder: Path) -> Workload:
    model = folder / "sft" / "final"
    if not model.exists():
        _teach_calls(folder)
    return Workload("prompts.jsonl", 8, (8, 4, 16), 2, 192, steps=2, model=str(model), tool="read")


def _teach_calls(folder: Path) -> None:
    """Train the model that makes three calls, and save its tokenizer with a template that TRL can parse them by."""
    library.write_rows(folder, get_json_schema(library.read))
    overrides = ["algo=sft", f"model.path={MODEL}", "data=file", f"data.train={folder / 'sft.jsonl'}"]
    overrides += ["data.chat_template=chatml_tools", "train.steps=24", "train.batch_size=4", "optim.lr=3e-4"]
    overrides += ["optim.schedule=linear", f"output_dir={folder / 'sft'}"]
    subprocess.run([sys.executable, "-m", "trainers", *runs.HARDWARE, *overrides], check=True, stdout=sys.stderr)
    path = folder / "sft" / "final" / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"response_template": library.RESPONSE_TEMPLATE}))


def main() -> None:
    parts = {part.__name__: part for part in (waits, trl, partial)}
    parser = argparse.ArgumentParser("python -m benchmarks.agents", description=__doc__)
    parser.add_argument("folder", type=lambda name: Path(name).absolute(), help="for the models, which are reused")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        print(f"\n{name}\n")
        for line in parts[name](arguments.folder):
            print(line, flush=True)


if __name__ == "__main__":
    main()
