"""reward=python: the user's function, called as TRL, verl or OpenRLHF would call it. Its signature tells which."""

import enum
import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.config.targets import load_target
from trainers.rewards import openrlhf, trl, verl
from trainers.rewards.base import Grade, RewardInput, Rows
from trainers.user_code.base import Handler, Overlap, Traits
from trainers.user_code.overlap import interleaver

Reader = Callable[[Any], list[Grade]]  # It reads what the function returns.


class Form(enum.Enum):
    """Whose convention a function follows. The value has the parameters that it may name."""

    TRL = trl.PARAMETERS
    VERL = verl.PARAMETERS
    OPENRLHF = openrlhf.PARAMETERS


class PythonReward(Handler):
    """Checks that the function fits the rows, and gives it the arguments that it names."""

    def __init__(self, config: Config, rows: Rows, has_environments: bool = False, key: str = "reward") -> None:
        self._key = f"{key}.function"
        self._target = str(config.reward.function)
        self._answer_key = config.data.answer_key
        thread_safe = config.reward.thread_safe
        if config.reward.concurrency == 1 and thread_safe is None:
            thread_safe = False
        if thread_safe is None:
            interleaver.prepare()
        self.function = load_target(self._key, self._target)

        parameters = inspect.signature(self.function).parameters.values()
        self._takes_any_keyword = any(one.kind is one.VAR_KEYWORD for one in parameters)
        self._parameters = {
            one.name: one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)
        }
        self._form = Form.TRL
        if "solution_str" in self._parameters:
            self._form = Form.VERL
        elif "queries" in self._parameters:
            self._form = Form.OPENRLHF

        self._columns: dict[str, str] = {}  # By the arguments in which they arrive.
        if self._form is Form.TRL:
            self._refuse_two_answers(rows)
            self._columns = trl.column_arguments(rows, self._answer_key)
        further = {"episodes": config.rollout.has_turns, "environments": has_environments}
        self._check_parameters(rows, [name for name, is_given in further.items() if is_given])
        overlap = _choose_overlap(self.function, thread_safe)
        self.traits = Traits(overlap, takes_one_response=self._form is Form.VERL)

    def __call__(self, inputs: RewardInput) -> list[Grade] | Awaitable[list[Grade]]:
        arguments, read = self._prepare_call(inputs)
        if not self._takes_any_keyword:
            arguments = {name: value for name, value in arguments.items() if name in self._parameters}
        returned = self.function(**arguments)
        if inspect.isawaitable(returned):
            return _read_later(returned, read)
        return read(returned)

    def count_responses(self, inputs: RewardInput) -> int:
        return len(inputs.texts)

    def _prepare_call(self, inputs: RewardInput) -> tuple[dict[str, Any], Reader]:
        """Return all the arguments of the function's form, and what reads its result."""
        if self._form is Form.VERL:
            return verl.arguments(inputs, self._answer_key), verl.grades
        if self._form is Form.OPENRLHF:
            read = functools.partial(openrlhf.grades, count=len(inputs.texts))
            return openrlhf.arguments(inputs, self._answer_key), read
        invocation = trl.Invocation(inputs)
        return invocation.arguments(self._columns), invocation.grades

    def _check_parameters(self, rows: Rows, further: list[str]) -> None:
        """Refuse a function that needs what neither the rows nor these further arguments of TRL's form give it."""
        available = {*self._columns, *self._form.value, *(further if self._form is Form.TRL else ())}
        for name, parameter in self._parameters.items():
            if parameter.default is parameter.empty and name not in available:
                _, columns = rows[0]
                raise ConfigError(
                    f"{self._key}={self._target} needs `{name}`, which is none of the data's columns "
                    f"{sorted(columns)}. Write it as f(prompts, completions, completion_ids, **columns), "
                    f"f({', '.join(verl.PARAMETERS)}) or f({', '.join(openrlhf.PARAMETERS)})."
                )
        if self._form is Form.OPENRLHF and "labels" in self._parameters:
            openrlhf.check_labels(rows, self._answer_key)
        if self._form is Form.VERL and "ground_truth" in self._parameters:
            verl.check_ground_truth(rows, self._answer_key)

    def _refuse_two_answers(self, rows: Rows) -> None:
        """The column of data.answer_key arrives as `answer` too, so a function cannot read another of that name."""
        if self._answer_key == "answer":
            return
        both = {"answer", self._answer_key}
        columns = {name for _, row in rows for name in row}
        # The keys that the function looks up in its `**columns` are among its constants.
        code = getattr(self.function, "__code__", None)
        names_read = {*self._parameters, *getattr(code, "co_consts", ())}
        if both <= columns and both <= names_read:
            raise ConfigError(
                f"data.answer_key={self._answer_key} reaches reward.function={self._target} as `answer`, and the rows "
                "have a column `answer` too. Rename that column, or name just one of the two in the function."
            )


def _choose_overlap(function: Callable[..., Any], thread_safe: bool | None) -> Overlap:
    if thread_safe is False:
        return Overlap.NEVER
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
        return Overlap.TASKS
    return Overlap.THREADS if thread_safe else Overlap.INTERLEAVED


async def _read_later(returned: Awaitable[Any], read: Reader) -> list[Grade]:
    return read(await returned)
