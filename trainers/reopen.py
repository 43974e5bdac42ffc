"""`resume RUN`, `evaluate RUN`, `export RUN` and `preview RUN`: the job that starts from a run's stored config."""

import contextlib
import copy
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from launchers.job import Job, make_job
from trainers import launch
from trainers.config import python_objects
from trainers.config.blend import FROM_SPLIT
from trainers.config.errors import ConfigError
from trainers.config.keys import Effect
from trainers.config.loading import arguments, compose, onto_stored
from trainers.config.loading.arguments import Arguments
from trainers.config.loading.grammar import key_of, quoted
from trainers.config.relevance import ineffective_keys
from trainers.config.schema import KEYS, Config, RewardConfig, find_key
from trainers.config.secrets.redaction import is_marked
from trainers.config.stored import flatten, from_dict, to_dict
from trainers.run import changes, checkpoint_record, fork, identity, run_files, run_folder, workdir
from trainers.run.saved_run import SavedRun

# A step is forked or exported with these keys as it was trained, and with the others as the run's last start had them.
_KEYS_OF_A_STEP = [
    name
    for name, declared in KEYS.items()
    if not declared.is_block
    and declared.has_effect(Effect.TRAINING | Effect.MEASURE | Effect.FORMATTING)
    and not declared.has_effect(Effect.IDENTITY)
    and not changes.is_among(name, ["checkpoint", "model.lora.merge"])
]
_ONLY_FOR_UPDATES = ("advantage", "policy_loss")  # of the `algo` block


@contextlib.contextmanager
def job_of(typed: Arguments, objects: python_objects.PythonObjects | None = None) -> Iterator[Job]:
    """Give the checked job of a command that names a run. `objects` are those of `trainers.train`.

    The job is to be run within the block, whose working folder is the run's.
    """
    assert typed.run
    run = SavedRun.open(typed.run)
    command = _last_value(typed.overrides, "command") or "train"
    start = {"train": _resuming, "evaluate": _evaluating, "export": _exporting, "preview": _previewing}[command]
    here = Path.cwd()
    folder = workdir.choose(run)
    if folder != here:  # Otherwise paths stay relative, so that the run can still move with its working folder.
        typed = _with_absolute_paths(typed, run)

    with contextlib.chdir(folder), start(run, typed) as job:
        if folder != here:
            job.notes["working folder"] = f"{folder}, as in the run"
        if objects:
            job = dataclasses.replace(job, objects=objects)
        if command != "export":
            _require_objects(job)
        yield job


def _with_absolute_paths(typed: Arguments, run: SavedRun) -> Arguments:
    source = _last_value(typed.overrides, "data.source") or _last_value(typed.overrides, "data")
    source = source or run.values["data"]["source"]
    return dataclasses.replace(
        typed,
        flags=[f"{flag}={Path(value).absolute()}" for flag, value in arguments.config_flags(typed.flags)],
        overrides=[workdir.with_absolute_paths(override, source) for override in typed.overrides],
    )


@contextlib.contextmanager
def _resuming(run: SavedRun, typed: Arguments) -> Iterator[Job]:
    named = _last_value(typed.overrides, "output_dir")
    folder = Path(named).expanduser().resolve() if named else run.folder
    if folder == run.folder:
        if typed.step is not None and run.kept_step(typed.step) != run.kept_step(None):
            raise ConfigError(
                f"{run.folder} has gone on beyond step {typed.step}. Add output_dir=NEW to fork that step."
            )
        if not run_files.saved_steps(folder) and (folder / "final").exists():
            raise ConfigError(
                f"{folder} has no checkpoint left to go on from. To begin another run from its model, give "
                f"{folder / 'final'} as model.path, or if it is an adapter, as model.lora.init."
            )
        yield _training_job(run, typed, folder)
    elif fork.exists(run, typed.step, folder):  # As with any run, the same command again resumes it.
        yield _training_job(SavedRun.open(folder), typed, folder)
    else:
        with _forking(run, typed, folder) as job:
            yield job


@contextlib.contextmanager
def _forking(run: SavedRun, typed: Arguments, folder: Path) -> Iterator[Job]:
    step = run.kept_step(typed.step)
    run_folder.require_empty("output_dir", folder)
    run = run.as_at(step, _KEYS_OF_A_STEP)
    run.values["wandb"]["name"] = None  # With the same name or folder, the two runs' curves would mix.
    if run.values["logger"]["tensorboard"]:
        run.values["logger"]["tensorboard"]["dir"] = None
    job = _training_job(run, typed, folder)
    job.notes["fork of"] = f"{run.folder}, at step {step}"
    if job.config.dry_run:
        yield job
        return
    with fork.starting(run, step, folder, is_alone=job.config.launcher.name != "external"):
        yield job


def _training_job(run: SavedRun, typed: Arguments, folder: Path) -> Job:
    job = _make_job(run, typed, [f"output_dir={quoted(str(folder))}"])
    _require_same_run(run, job.config)
    return dataclasses.replace(job, run=str(folder))


@contextlib.contextmanager
def _evaluating(run: SavedRun, typed: Arguments) -> Iterator[Job]:
    given = set(map(key_of, typed.overrides))
    added = [] if "output_dir" in given else [f"output_dir={quoted(str(run.folder))}"]
    if "eval.checkpoint" in given:
        if typed.step is not None:
            raise ConfigError("step and eval.checkpoint both say what is evaluated. Give one of them.")
    elif typed.step == 0:
        if run.values["train"]["stage_from"]:
            raise ConfigError(f"Step 0 of this stage is {run.values['train']['stage_from']}. Evaluate that run.")
        added.append("eval.checkpoint=null")
    else:
        step = run.kept_step(typed.step)
        run = run.as_at(step, changes.FORMATTING)
        added.append(f"eval.checkpoint={quoted(str(run.checkpoint(step)))}")

    run = _without_training(run)
    run.values["eval"]["keep_step"] = True
    names_other_rows = "data.eval" in given and _last_value(typed.overrides, "data.eval") != FROM_SPLIT
    if names_other_rows:
        run.values["data"]["split"] = None
    job = _make_job(run, typed, added)
    # With no held-out rows, `evaluate` takes those of data.train. Here their score would pass for a held-out one.
    if job.config.data.evaluates_on_train and not (run.values["data"]["eval"] or given & {"data.eval", "data.train"}):
        raise ConfigError(f"{run.folder} has held no rows out. Give data.eval, with the rows to evaluate on.")
    yield job


@contextlib.contextmanager
def _previewing(run: SavedRun, typed: Arguments) -> Iterator[Job]:
    if typed.step is not None:
        raise ConfigError("step has no effect on `preview`, which shows the first rows. Leave it out.")
    yield _make_job(_without_training(run), typed, [])


@contextlib.contextmanager
def _exporting(run: SavedRun, typed: Arguments) -> Iterator[Job]:
    step = run.kept_step(typed.step)
    run = _without_training(run.as_at(step, _KEYS_OF_A_STEP))
    reads_data = checkpoint_record.TOKENIZER not in run.record(step)["model"]
    if not reads_data:  # No reward is started then, so no secret of one need be typed.
        run.values["reward"] = dataclasses.asdict(RewardConfig(name="math"))
        run.values["eval"]["reward"] = {}
    variables = run.values["hw"]["env"]
    run.values["hw"] |= {"env": {name: value for name, value in variables.items() if not is_marked(value)}}
    run.values["hw"]["network_env"] = {}
    _refuse_unread_by_export(run, typed, reads_data)

    scratch = Path(tempfile.mkdtemp(prefix="hydra-trainers-export-"))  # The worker's logs matter only if it crashes.
    added = [f"export.checkpoint={quoted(str(run.checkpoint(step)))}", f"output_dir={quoted(str(scratch))}"]
    on_this_machine = Arguments(typed.flags, ["launcher=local", "engine=ddp", *typed.overrides])
    try:
        yield _make_job(run, on_this_machine, added)
    finally:
        with contextlib.suppress(OSError):
            scratch.rmdir()


def _refuse_unread_by_export(run: SavedRun, typed: Arguments, reads_data: bool) -> None:
    """Beside its own keys, an export takes only those that say where something is now, or give a secret."""
    hidden = [key for key, value in flatten(run.values) if is_marked(value)]
    for key in map(key_of, typed.overrides):
        declared = find_key(key)
        if key == "output_dir":
            raise ConfigError("`export` writes to the folder that `to=` names. Give that in place of output_dir.")
        if key == "export.checkpoint":
            raise ConfigError("With a run's folder, step=N says what is exported. Leave out export.checkpoint.")
        if not declared or changes.is_among(key, ["command", "dry_run", "export", "hw", "launcher", "slurm"]):
            continue
        is_read = reads_data or key.startswith("model.") or key == "data.train"  # A corpus may have the tokenizer.
        says_where = declared.names or declared.is_map or key in ("data", "reward")
        gives_secret = any(changes.is_among(name, [key]) for name in hidden)
        if not (gives_secret or (is_read and says_where)):
            own_keys = ", ".join(arguments.EXPORT_KEYS)
            raise ConfigError(f"{key} has no effect on an export. Leave it out; `export` takes step, {own_keys}.")


def _without_training(run: SavedRun) -> SavedRun:
    """Return the run without what only its training reads, so that this need be neither at hand nor valid."""
    values = copy.deepcopy(run.values)
    values["callbacks"] = []
    values["checkpoint"] |= {"best": None, "best_goal": None}  # It may name a part of a reward that is replaced.
    algo = values["algo"]
    if any(python_objects.is_target(algo[name] or "") for name in _ONLY_FOR_UPDATES):
        algo |= {name: KEYS[f"algo.{name}"].default for name in _ONLY_FOR_UPDATES}
        algo["options"] = {}
    return dataclasses.replace(run, values=values)


def _make_job(run: SavedRun, typed: Arguments, added: list[str]) -> Job:
    """Return the job of the stored config under the typed overrides, and under those that the command has `added`."""
    overrides = launch.with_variables([*typed.overrides, *added])
    typed_before = onto_stored.still_typed(run.typed_keys, overrides)

    def files(options: list[str]) -> Any:
        return launch.compose_files(options, typed.flags)

    values = run.values | {"dry_run": False}
    composed = onto_stored.compose_onto(values, overrides, typed_before, files)
    _drop_outdated(composed, from_dict(run.values), given=list(map(key_of, overrides)))
    job = make_job(composed, overrides, flags=typed.flags, typed_before=typed_before)
    job = dataclasses.replace(job, run=str(run.folder))
    launch.check_single(job)
    return job


def _drop_outdated(composed: Any, stored: Config, given: list[str]) -> None:
    """Give its default to each stored key that the overrides leave with no effect, as optim.min_lr with no schedule."""
    outdated = ineffective_keys(compose.to_config(composed), []).keys() - ineffective_keys(stored, []).keys()
    for key in outdated:
        if not any(changes.is_among(name, [key]) for name in given):
            OmegaConf.update(composed, key, KEYS[key].default, merge=False)


def _require_same_run(run: SavedRun, config: Config) -> None:
    """Refuse overrides that no checkpoint of the run could go on with. The workers judge what only they can see."""
    found = identity.early_differences(run.folder, config)
    if found:
        raise ConfigError(
            f"The checkpoints of {run.folder} cannot go on with this: {'; '.join(found)}. Restore that. To begin "
            "another run from these weights, `export` them, and give the result as model.path."
        )


def _require_objects(job: Job) -> None:
    """Refuse a job that names code which was only in the memory of an earlier script."""
    missing = []
    for key, value in flatten(to_dict(job.config)):
        targets = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]
        if any(python_objects.is_target(target) and not job.objects.has(target) for target in targets):
            missing.append(key)
    if missing:
        raise ConfigError(
            f"The code of {', '.join(missing)} was passed to trainers.train, and no file keeps it. Name it as "
            f'{missing[0]}=FILE.py:NAME, or pass it again, as in trainers.train("resume", RUN, reward=score).'
        )


def _last_value(overrides: list[str], key: str) -> str | None:
    """Return the text that the last override of a key gives it, if there is one."""
    values = [OverridesParser.create().parse_override(one).value() for one in overrides if key_of(one) == key]
    return None if not values or values[-1] is None else str(values[-1])
