"""`evaluate`: a run's own data and scoring, with no training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainers.algorithms.base import Algorithm
from trainers.algorithms.context import Context
from trainers.checkpoint import tensor_files, trained_actor, training_note
from trainers.commands.build import build_engine, open_algorithm
from trainers.config.errors import ConfigError
from trainers.config.eval_metrics import STDERR
from trainers.config.schema import KEYS, Config
from trainers.config.secrets.redaction import is_marked, unknown_secret
from trainers.devices import Device
from trainers.distributed.peers import Peers
from trainers.engines.base import ACTOR, Role
from trainers.models.base import Model
from trainers.reporting.console import printable, show_example, show_plan
from trainers.reporting.records import Records
from trainers.reporting.scores import with_error
from trainers.run import changes, run_folder
from trainers.run.start import restrict_rows, write_config

# With these, the figures of a checkpoint that was trained on preferences mean what they did in its run.
PREFERENCE_KEYS = [
    name for name, key in KEYS.items() if {"implicit_reward", "labels", "score_head"} & {*(key.needs or ())}
]


@dataclass(frozen=True)
class _Training:
    """What is known of the run that trained the model."""

    settings: changes.Settings
    # These come only with a checkpoint.
    weights: tensor_files.TensorReader | None = None
    model_record: dict[str, Any] | None = None
    step: int = 0
    algorithm_state: dict[str, Any] | None = None


def run(config: Config, device: Device, peers: Peers, notes: Mapping[str, str]) -> None:
    """Score the model on the held-out data. Every rank makes the call."""
    peers.run_on_main_process(lambda: run_folder.require_own(config.folder))
    training = _find_training(config, peers)
    inherited_keys = _inherit_formatting(config, training.settings)
    data_parallel = peers.data_parallel(config.engine.tp, config.engine.pp)
    context = Context(config, device, data_parallel, resumed_model=training.model_record)
    with open_algorithm(context) as algorithm:
        peers.init_process_group(config.hw.backend, device)
        if config.eval.keep_step:
            _go_to_step(context, algorithm, training)
        roles = algorithm.roles()
        actor = Role(lambda: _freeze(roles[ACTOR].build(), training.weights), trainable=False, is_saved=False)
        others = {name: role for name, role in roles.items() if name in algorithm.evaluated_with}
        with peers.busy():
            engine = build_engine(context, {ACTOR: actor, **others})
        if peers.is_main_process:
            run_folder.set_aside_results(config.folder)
            restrict_rows(config)
            write_config(config)  # With this, the folder is known as a run's even if the evaluation fails.

        metrics = algorithm.evaluate(engine)
        if not metrics:
            raise ConfigError(
                "There is nothing to evaluate on. Set data.eval, or for your own module data.eval_dataset."
            )
        if peers.is_main_process:
            records = Records(config.folder, None, device)
            step, _ = context.steps
            records.step(step, metrics, None)
            records.close("finished")
            _show_result(config, algorithm, metrics, inherited_keys, notes)


def _find_training(config: Config, peers: Peers) -> _Training:
    if not config.eval.checkpoint:
        exported = Path(config.model.lora.init or config.model.path).expanduser()
        return _Training(peers.run_on_main_process(lambda: training_note.formatting_of(exported)))
    path = Path(config.eval.checkpoint).expanduser()
    with peers.busy():
        record = peers.run_on_main_process(lambda: trained_actor.read_checked(path, config, f"eval.checkpoint={path}"))
    if not (path / ACTOR).is_dir():
        raise ConfigError(f"eval.checkpoint={path} is not on every node. Put it in a folder that they share.")
    weights = tensor_files.TensorReader(path / ACTOR)
    return _Training(record["settings"], weights, record["model"], record["step"], record["algorithm"])


def _go_to_step(context: Context, algorithm: Algorithm, training: _Training) -> None:
    """Have responses scored as the run did at this step."""
    algo = context.config.algo
    context.steps = (training.step, algorithm.last_step(0))  # A reward may read both.
    is_same_algorithm = training.settings.get("algo._target_") == algo._target_
    if algo.needs.sampler and is_same_algorithm and training.algorithm_state:
        # The scores that training has seen tell what a failure counts as, and whether 0 and 1 mean wrong and right.
        algorithm.load_state(training.algorithm_state)


def _inherit_formatting(config: Config, trained_with: changes.Settings) -> list[str]:
    """Give the training run's values to the unset keys of formatting and of the loss. Return those that changed."""
    current = changes.settings(config)
    defaults = changes.settings(Config())
    inheritable = list(changes.FORMATTING)
    needs = config.algo.needs
    if trained_with.get("algo.needs.rows") == needs.rows and not needs.sampler:
        inheritable.append("data.max_length")  # The loss depends on where rows and windows are cut.

    if needs.has_preferences and trained_with.get("algo._target_") == config.algo._target_:
        inheritable += PREFERENCE_KEYS

    inherited = []
    for key, value in trained_with.items():
        is_unset = current.get(key) == defaults.get(key)
        if changes.is_among(key, inheritable) and is_unset and value != defaults.get(key):
            if is_marked(value):
                raise unknown_secret(key)
            _set_key(config, key, value)
            inherited.append(key)
    return inherited


def _set_key(config: Config, key: str, value: Any) -> None:
    """Set a key, which may lie within one of its block's maps."""
    block, *maps, name = key.split(".")
    node = vars(getattr(config, block))
    for map_name in maps:
        node = node.setdefault(map_name, {})
    node[name] = value


def _freeze(model: Any, checkpoint: tensor_files.TensorReader | None) -> Model:
    """Return the model frozen, and set to load a checkpoint's weights in place of those that were trained."""
    if checkpoint:
        trained_actor.load_from(model, checkpoint)
    return model.requires_grad_(False)


def _show_result(
    config: Config,
    algorithm: Algorithm,
    metrics: Mapping[str, float],
    inherited_keys: Sequence[str],
    notes: Mapping[str, str],
) -> None:
    if algorithm.example:
        show_example("The first response", algorithm.example)
    plan = algorithm.plan()
    facts = {
        "model": plan.get("model"),
        "checkpoint": config.eval.checkpoint,
        "data": plan.get("data"),
        "as trained": ", ".join(inherited_keys),
    }
    known_facts = {label: text for label, text in facts.items() if text}
    means = [name for name in metrics if not name.endswith(STDERR)]
    scores = {printable(name.removeprefix("eval/")): with_error(metrics, name, ".4f", ".4f") for name in means}
    show_plan({**known_facts, **scores, "folder": str(config.folder), **notes})
