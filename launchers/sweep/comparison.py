"""Jobs are ranked only by a figure that means the same in each of them."""

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from trainers.config import objective
from trainers.config.blend import FROM_SPLIT
from trainers.config.eval_metrics import MetricName, unscoped
from trainers.config.reward_mix import held_out_reward, parts_of
from trainers.config.schema import Config, RewardConfig
from trainers.config.schema.needs import KINDS

Terms = dict[str, Any]  # The settings that give a metric its meaning, by their keys.

_QUALITY_METRICS = re.compile(
    r"(eval|preference|distill)/.+|reward/(mean|min|max|parts/.+)|sampling/score|loss|perplexity"
)
_JUDGE_KEYS = ("name", "function", "url", "path", "label")  # These say who gives a reward's score.
_SFT_TARGET_KEYS = ("data.max_length", "data.chat_template", "data.chat_template_kwargs", "data.drop_thinking")
_PREFERENCE_MODEL_KEYS = ("algo._target_", "algo.preference_loss", "algo.reference_path")
_PREFERENCE_SCALE_KEYS = ("beta", "simpo_gamma", "desirable_weight", "undesirable_weight", "center_coef")
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class Objective:
    """The metric by which jobs are ranked, and whether to maximize or to minimize it."""

    metric: str
    goal: str
    obstacle: str = ""  # Why the jobs cannot be ranked by it, and what to do.
    reason: str = ""  # Why it replaces the usual metric.


def choose(configs: Sequence[Config], have_run: bool) -> Objective:
    """Return the jobs' usual objective, or a part of their reward if only that is the same for all."""
    first = configs[0]
    usual = objective.metric(first)
    problem = difference(configs, usual, have_run)
    if not problem:
        return Objective(usual, objective.goal(first))
    for name in _substitute_metrics(configs):
        if not difference(configs, name, have_run):
            return Objective(name, objective.goal(first, name), reason=problem)
    advice = f"To rank them by it all the same, add sweep.metric={usual}."
    if _other_meanings(configs, usual, have_run):
        advice = "Set sweep.metric to a figure that does, or `evaluate` the models of separate runs under one setting."
    return Objective(usual, objective.goal(first), obstacle=f"{problem} {advice}")


def difference(configs: Sequence[Config], metric: str, have_run: bool) -> str:
    """Return a sentence on why the metric means different things in these jobs, or nothing if it does not."""
    keys = _other_meanings(configs, metric, have_run)
    if not configs[0].sweep.metric:  # To name the metric is to ask which of these settings gives the best figure.
        keys += _differing([_procedure(config, metric) for config in configs])
    if not keys:
        return ""
    return f"The jobs differ in {', '.join(keys)}, so {metric} does not mean the same in each."


def meaning(config: Config, metric: str) -> Terms:
    """Return the settings that say which rows are scored, and by whom. Studies store them: see `upgraded`."""
    terms: Terms = {"sweep.metric": objective.metric(config), "sweep.goal": objective.goal(config, metric)}
    if not _QUALITY_METRICS.fullmatch(metric):
        return terms  # A speed or a length is what it is, whatever was trained.
    data = config.data
    keys = ["data.source", "data.repo", "data.subset", "data.answer_key"]
    is_held_out = metric.startswith("eval/")
    name = MetricName.parse(metric, config.eval.sets)
    if is_held_out:
        terms |= _held_out_terms(config, name)
    metric = unscoped(metric, config.eval.sets)
    if not is_held_out:
        keys += ["data.train", "data.dataset"]
    elif name.set_name:
        keys.append("eval.max_rows")
    elif data.eval == FROM_SPLIT:
        keys += ["data.train", "data.split", "eval.max_rows"]
    else:
        keys += ["data.eval", "data.eval_dataset", "eval.max_rows"]
    if metric == "loss":
        keys.append("algo.loss_aggregation")
    if re.fullmatch(r"reward/(mean|min|max)", metric):
        keys.append("algo.overlong_buffer")
    if metric in ("eval/kl", "distill/kl"):
        keys.append("algo.teacher")
    if config.algo.needs.has_preferences and not metric.endswith("/accuracy"):
        keys += [*_PREFERENCE_MODEL_KEYS, *(f"algo.{name}" for name in _PREFERENCE_SCALE_KEYS)]
    if data.drop_overlong:
        keys += ["data.drop_overlong", "data.max_length", "rollout.max_new_tokens"]
    terms |= _values(config, keys)
    own_reward = held_out_reward(config)
    if is_held_out and own_reward:
        return terms | {f"eval.{key}": value for key, value in _reward_terms(own_reward, metric).items()}
    if config.algo.needs.reward:
        return terms | _reward_terms(config.reward, metric)
    return terms | {"algo.needs.rows": config.algo.needs.rows}


def upgraded(stored: Terms) -> Terms:
    """Return a stored study's terms as `meaning` gives them. Earlier releases told the rows by algo.kind."""
    terms = dict(stored)
    if "algo.kind" in terms:
        terms["algo.needs.rows"] = KINDS[terms.pop("algo.kind")].rows
    return terms


def _other_meanings(configs: Sequence[Config], metric: str, have_run: bool) -> list[str]:
    """Return the differences between the jobs that no naming of the metric can make up for."""
    keys = _differing([meaning(config, metric) for config in configs])
    if _depends_on_tokenizer(configs[0], metric) and not _share_a_vocabulary(configs, have_run):
        keys.append("their tokenizers")
    return keys


def _held_out_terms(config: Config, name: MetricName) -> Terms:
    """Return those keys of `eval` that bear on the metric and are set. A study of an earlier release has none."""
    settings = config.eval
    terms: Terms = {}
    if name.set_name:
        terms[f"eval.sets.{name.set_name}"] = settings.sets[name.set_name]
    elif settings.sets and not config.data.eval:
        terms["eval.sets"] = settings.sets
    if name.value is not None:
        terms["eval.by"] = settings.by
    if settings.pass_score is not None and name.figure.startswith(("accuracy", "avg@", "pass@")):
        terms["eval.pass_score"] = settings.pass_score
    return terms


def _reward_terms(reward: RewardConfig, metric: str) -> Terms:
    """Return the settings of the reward, or of the one part of it that the metric is about."""
    if reward.name != "mix":
        return {f"reward.{key}": getattr(reward, key) for key in _JUDGE_KEYS}
    is_of_a_part = "/parts/" in metric
    terms: Terms = {"reward.name": "mix"}
    for name, part in parts_of(reward).items():
        if is_of_a_part and metric.split("/")[2] != name:
            continue
        keys = _JUDGE_KEYS if is_of_a_part else (*_JUDGE_KEYS, "weight")
        terms |= {f"reward.parts.{name}.{key}": getattr(part, key) for key in keys}
    return terms


def _procedure(config: Config, metric: str) -> Terms:
    """Return the settings that move the figure although the model is the same."""
    needs = config.algo.needs
    if needs.includes("documents"):
        return _values(config, ["data.max_length"])
    if needs.includes("own_module"):
        return {"model.module._target_": config.model.module.get("_target_")}  # It defines the loss.
    if needs.has_preferences:
        return _values(config, [*_SFT_TARGET_KEYS, *_PREFERENCE_MODEL_KEYS])
    if not needs.sampler:
        return _values(config, _SFT_TARGET_KEYS)
    if metric.startswith("eval/") and unscoped(metric, config.eval.sets) != "eval/kl":
        key = "the temperature of evaluation"
        temperature = _evaluation_temperature(config)
    else:
        key = "rollout.temperature"
        temperature = config.rollout.temperature
    sampling = _values(config, ["rollout.top_p", "rollout.top_k"]) if temperature else {}
    episodes = _values(config, ["rollout.tools", "rollout.environment", "rollout.agent"])
    return {key: temperature, **episodes, **sampling}


def _evaluation_temperature(config: Config) -> float:
    if config.eval.temperature is not None:
        return config.eval.temperature
    return 0.0 if config.eval.samples == 1 else config.rollout.temperature


def _substitute_metrics(configs: Sequence[Config]) -> list[str]:
    """Return the held-out means of the parts that can speak for a mix: right answers, then the heaviest fixed part."""
    first = configs[0]
    if first.sweep.metric or objective.metric(first) != "eval/reward":
        return []
    if any(config.reward.name != "mix" or config.eval.reward for config in configs):
        return []
    parts = parts_of(first.reward)
    swept = _differing([_part_weights(config) for config in configs])
    right = [name for name, part in parts.items() if part.name == "math"]
    fixed = [name for name, part in parts.items() if name not in swept and part.weight > 0]
    fixed.sort(key=lambda name: -parts[name].weight)
    return [f"eval/parts/{name}" for name in (*right, *fixed)]


def _part_weights(config: Config) -> Terms:
    return {name: part.weight for name, part in parts_of(config.reward).items()}


def _values(config: Config, keys: Sequence[str]) -> Terms:
    return {key: attrgetter(key)(config) for key in keys}


def _differing(terms: Sequence[Terms]) -> list[str]:
    """Return the keys that do not have the same value in all the terms."""
    keys = dict.fromkeys(key for one in terms for key in one)
    return [key for key in keys if any(one.get(key) != terms[0].get(key) for one in terms)]


def _depends_on_tokenizer(config: Config, metric: str) -> bool:
    """Return whether the metric is a loss for each of the tokenizer's tokens. A Megatron corpus brings its own."""
    is_loss = unscoped(metric, config.eval.sets).removeprefix("eval/") in ("loss", "perplexity", "kl", "distill/kl")
    needs = config.algo.needs
    return is_loss and needs.includes("language_model") and not needs.reward and config.data.source != "megatron"


def _share_a_vocabulary(configs: Sequence[Config], have_run: bool) -> bool:
    """Return whether the jobs' vocabularies agree. That of a hub model may be unknown until its job has fetched it."""
    names = [_tokenizer_names(config) for config in configs]
    if len(set(names)) == 1:
        return True
    vocabularies: set[object] = set()
    for config, own_names in zip(configs, names, strict=True):
        exported = [str(config.folder / "final")] if have_run else []
        digest = _first_vocabulary([*own_names, *exported])
        if digest:
            vocabularies.add(digest)
        elif have_run:
            vocabularies.add(own_names)  # It cannot be read, so only the same names are sure to give the same one.
    return len(vocabularies) <= 1


def _tokenizer_names(config: Config) -> tuple[str, ...]:
    """Return where a run looks for its tokenizer, in order."""
    model = config.model
    if model.tokenizer:
        return (model.tokenizer,)
    return tuple(name for name in (model.lora.init, model.path) if name)


def _first_vocabulary(names: Sequence[str]) -> str | None:
    for name in names:
        digest = _vocabulary(name)
        if digest:
            return digest
    return None


def _vocabulary(name: str) -> str | None:
    """Return a digest of the vocabulary in this file, this folder, or the hub's cache. Nothing is fetched."""
    from huggingface_hub import try_to_load_from_cache

    path = Path(name).expanduser()
    for file_name in _VOCABULARY_FILES:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            if path.exists():
                return _digest(path if path.suffix == ".model" else path / file_name)
            return _digest(Path(try_to_load_from_cache(name, file_name)))  # type: ignore[arg-type]
    return None


@functools.cache
def _digest(path: Path) -> str:
    content = path.read_bytes()
    if path.suffix == ".json":
        table = json.loads(content)
        vocabulary = table["model"]["vocab"] if path.name == "tokenizer.json" else table
        content = json.dumps(vocabulary, sort_keys=True).encode()
    return hashlib.sha256(content).hexdigest()
