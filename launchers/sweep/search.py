"""A search, whose sweeper draws each batch of jobs from the scores of those before."""

import dataclasses
from collections.abc import Sequence

from omegaconf import DictConfig

from launchers.sweep import comparison, ranking, study
from launchers.sweep.comparison import Objective
from launchers.sweep.ranking import Result
from trainers.config.errors import ConfigError
from trainers.config.schema import Config


def choose_objective(sweeper: DictConfig, configs: Sequence[Config]) -> Objective:
    """Return what the search optimizes from its first batch to its last. `configs` span its space."""
    objective = comparison.choose(configs, have_run=False)
    if objective.obstacle:
        raise ConfigError(f"The search has nothing to go by. {objective.obstacle}")
    if objective.goal not in str(sweeper.direction):
        raise ConfigError(
            f"The sweeper would not {objective.goal} {objective.metric}. "
            f"Set hydra.sweeper.direction={objective.goal}, or change sweep.goal."
        )
    study.require_same_objective(sweeper, configs[0], objective.metric)
    return objective


def check_batch(objective: Objective, earlier: Sequence[Result], batch: Sequence[Result]) -> None:
    """Raise ConfigError if the batch's scores would not compare. A custom space shows only as it is drawn from."""
    problem = _difference(objective, [*earlier, *batch], have_run=False)
    if problem:
        raise _give_up(objective, earlier, problem)


def check_results(objective: Objective, results: Sequence[Result]) -> None:
    """Raise ConfigError if the scores so far are of no use. A hub model's tokenizer shows only once it is fetched."""
    finished = [result for result in results if result.has_finished]
    problem = _difference(objective, finished, have_run=True)
    if problem:
        raise _give_up(objective, results, problem)
    missing = ranking.missing_metric(results)
    if missing:
        raise ConfigError(missing)


def _difference(objective: Objective, results: Sequence[Result], have_run: bool) -> str:
    configs = ranking.configs_of(results)
    return comparison.difference(configs, objective.metric, have_run) if configs else ""


def _give_up(objective: Objective, results: Sequence[Result], problem: str) -> ConfigError:
    """Keep the results from being ranked, and return the error that ends the search."""
    for result in results:
        result.objective = dataclasses.replace(objective, obstacle=problem)
    return ConfigError(f"The search cannot go on. {problem} Fix that setting, and search over the others.")
