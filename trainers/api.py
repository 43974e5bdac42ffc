"""`trainers.train`: the command, called from a script or a notebook."""

import dataclasses
import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from launchers.job import Job
from trainers import launch, reopen
from trainers.callbacks import check_callback, restore_attributes
from trainers.config import python_objects
from trainers.config.errors import ConfigError
from trainers.config.loading import arguments, grammar
from trainers.data.sources.in_memory import store_rows

Function = Callable[..., Any]
Rows = Collection[Mapping[str, Any]]


@dataclass(frozen=True)
class Result:
    """What a run has left in its folder."""

    output_dir: Path
    metrics: list[dict[str, Any]] = field(repr=False)  # The rows of metrics.jsonl.
    final: Path  # The trained model, in the form that `transformers` or PEFT loads.


def train(
    *overrides: str,
    data: Rows | None = None,
    eval_data: Rows | None = None,
    reward: Function | Sequence[Function] | None = None,
    tools: Sequence[Function] = (),
    environment: Function | Mapping[str, Function] | None = None,
    agent: Function | None = None,
    advantage: Function | None = None,
    policy_loss: Function | None = None,
    callbacks: Sequence[Any] = (),
    output_dir: str | os.PathLike[str] | None = None,
) -> Result:
    """Run `python -m trainers OVERRIDES` to its end, with data and code from this process.

    Training runs in worker processes, one for each device, which get copies of the functions and callbacks.

    Args:
        overrides: The words of the command line, such as "algo=grpo" and "train.steps=20".
        data: The training rows, as a list of dicts or a `datasets.Dataset`.
        eval_data: The held-out rows, likewise.
        reward: A reward function, or a list of them whose scores are added.
        tools: Typed functions with docstrings, which the model may call.
        environment: A class whose public methods are tools, a dict of such classes, or a function that answers the
            model's turns.
        agent: Your own loop, `async def f(client, **row)`.
        advantage: A function from a group's rewards to its advantages.
        policy_loss: A function of `(log_probs, old_log_probs, advantages)` that returns each token's loss.
        callbacks: Objects or classes with any of `on_start`, `on_step`, `on_evaluate`, `on_save` and `on_end`.
        output_dir: The run's folder. If it has a checkpoint, the run resumes from that.

    Raises:
        ConfigError: The config, the data or the code has a mistake.
        RunError: The run has failed.
    """
    _check_overrides(overrides)
    typed = launch.parse(overrides)
    arguments.refuse_other_flags(typed, "trainers.train starts one run")
    callbacks = _as_list(callbacks)

    with launch.explaining_errors(typed):
        settings = _Settings(typed)
        settings.add_rewards(reward)
        rewards = set(settings.objects)
        settings.add_tools(_as_list(tools))
        settings.add_environment(environment)
        # These run in one process. The rewards join them only beside an environment.
        hosted = [target for target in settings.objects if environment or target not in rewards]
        settings.add_function("agent", "rollout.agent", agent)
        settings.add_function("advantage", "algo.advantage", advantage)
        settings.add_function("policy_loss", "algo.policy_loss", policy_loss)
        settings.add_callbacks(callbacks)
        objects = python_objects.pack(settings.objects, together=hosted)
        settings.add_rows(data, eval_data)
        if output_dir is not None:
            settings.add("output_dir", "output_dir", grammar.quoted(os.fspath(output_dir)))

        with _job_of(typed, objects) as job:
            try:
                launch.run_job(job)
            finally:
                restore_attributes(callbacks, objects.reply)
    if job.config.export.to:
        exported = Path(job.workdir) / Path(job.config.export.to).expanduser()
        return Result(exported, [], exported)
    return Result(job.folder, _read_metrics(job.folder), job.folder / "final")


def _job_of(typed: arguments.Arguments, objects: python_objects.PythonObjects) -> AbstractContextManager[Job]:
    if typed.run:
        return reopen.job_of(typed, objects)
    return nullcontext(dataclasses.replace(launch.compose_job(typed, needs_own_folder=True), objects=objects))


class _Settings:
    """Adds the overrides that keyword arguments stand for to a command line, and collects the objects in them."""

    def __init__(self, typed: arguments.Arguments) -> None:
        self._overrides = typed.overrides
        self._typed = {grammar.key_of(override): override for override in typed.overrides}
        self.objects: dict[str, Any] = {}  # By their targets.

    def add(self, argument: str, key: str, value: str) -> None:
        """Set a key for the named argument. `value` is in Hydra's grammar."""
        is_open_map = key.startswith("reward.parts.")
        override = f"++{key}={value}" if is_open_map else f"{key}={value}"
        if key not in self._typed:
            self._overrides.append(override)
        elif self._typed[key] != override:
            raise ConfigError(f"The argument `{argument}` and the override {key}=... both set {key}. Give one of them.")

    def add_rows(self, data: Rows | None, eval_data: Rows | None) -> None:
        is_evaluation = self._typed.get("command") == "command=evaluate"
        if data is not None:
            self.add("data", "data", "file")
            self.add("data", "data.train", grammar.quoted(str(store_rows("data", data))))
        elif eval_data is not None and is_evaluation:
            self.add("eval_data", "data", "file")
        if eval_data is not None:
            self.add("eval_data", "data.eval", grammar.quoted(str(store_rows("eval_data", eval_data))))

    def add_function(self, argument: str, key: str, function: Function | None) -> None:
        if function is not None:
            _check_function(argument, key, function)
            self.add(argument, key, self._name(function))

    def add_tools(self, tools: Sequence[Function]) -> None:
        for tool in tools:
            _check_function("tools", "rollout.tools", tool)
        if tools:
            self.add("tools", "rollout.tools", f"[{','.join(map(self._name, tools))}]")

    def add_environment(self, environment: Function | Mapping[str, Function] | None) -> None:
        if not (isinstance(environment, Mapping) and environment):
            self.add_function("environment", "rollout.environment", cast(Function | None, environment))
            return
        for factory in environment.values():
            _check_function("environment", "rollout.environment", factory)
        self.add("environment", "rollout.environment", self._name(dict(environment)))

    def add_rewards(self, reward: Function | Sequence[Function] | None) -> None:
        if reward is None:
            return
        functions = _as_list(reward)
        if not functions:
            raise ConfigError("`reward` is an empty list. Give a function, or leave it out.")
        if len(functions) == 1:
            self.add("reward", "reward", "python")
            self.add_function("reward", "reward.function", functions[0])
            return
        self.add("reward", "reward", "mix")
        part_names: list[str] = []
        for function in functions:
            _check_function("reward", "reward.function", function)
            part_names.append(_unique(python_objects.name_of(function), part_names))
            self.add("reward", f"reward.parts.{part_names[-1]}.function", self._name(function))

    def add_callbacks(self, callbacks: Sequence[Any]) -> None:
        for callback in callbacks:
            check_callback(callback)
        if callbacks:
            self.add("callbacks", "callbacks", f"[{','.join(map(self._name, callbacks))}]")

    def _name(self, value: Any) -> str:
        """Keep the object, and return the quoted target by which the workers will find it."""
        taken = [target.partition(":")[2] for target in self.objects]
        target = python_objects.target_for(value, _unique(python_objects.name_of(value), taken))
        self.objects[target] = value
        return grammar.quoted(target)


def _check_overrides(overrides: Sequence[Any]) -> None:
    for override in overrides:
        if not isinstance(override, str):
            raise ConfigError(
                f'An override is a string such as "train.steps=20", and one is of type {type(override).__name__}. '
                "Pass each as an argument of its own, and data or functions by keyword."
            )


def _check_function(argument: str, key: str, function: Any) -> None:
    if not callable(function):
        raise ConfigError(
            f"`{argument}` must be a function, and is of type {type(function).__name__}. "
            f'To name one in a file, use the override "{key}=FILE.py:NAME".'
        )


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _unique(name: str, taken: Collection[str]) -> str:
    """Return the name, with a number if it is taken, as that of a second lambda is."""
    candidate = name
    number = 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


def _read_metrics(folder: Path) -> list[dict[str, Any]]:
    path = folder / "metrics.jsonl"
    if not path.exists():  # Nothing was trained, as in a preview, or the folder is on another machine.
        return []
    with path.open("rb") as file:
        return [json.loads(line) for line in file]
