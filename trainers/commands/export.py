"""`export`: a checkpoint as a model that other tools load. It is written by the code that writes final/."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from trainers import kernels
from trainers.algorithms.context import Context
from trainers.checkpoint import atomic, rounding, tensor_files, tokenizer_record, trained_actor, training_note, untried
from trainers.checkpoint.space import describe_bytes
from trainers.checkpoint.trained_actor import StoredActor
from trainers.checkpoint.upload import Upload
from trainers.commands.build import open_algorithm
from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.devices import Device
from trainers.distributed.peers import Peers
from trainers.engines.base import ACTOR, Engine
from trainers.models.base import Model
from trainers.models.hf.saving import save_language_model
from trainers.reporting.console import show_plan
from trainers.run import checkpoint_record, run_folder
from trainers.run.checkpoint_record import Record

log = logging.getLogger(__name__)

Write = Callable[[Path], None]


def run(config: Config, device: Device, peers: Peers, notes: Mapping[str, str]) -> None:
    """Write the model, and upload it if that is asked for. There is one rank, on the CPU."""
    settings = config.export
    checkpoint = Path(str(settings.checkpoint)).expanduser()
    folder = Path(str(settings.to)).expanduser().resolve()
    run_folder.require_empty("to", folder)
    upload = Upload(settings.hub, settings.private) if settings.hub else None
    record = trained_actor.read_checked(checkpoint, config, label=str(checkpoint))
    if (checkpoint / untried.MARK).exists():
        log.warning(f"No gradient has yet shown the weights of step {record['step']} sound. Evaluate them before use.")

    if settings.merge is not None:
        config.model.lora.merge = settings.merge
    kernels.start("portable", device.torch_device)  # Building a model probes it, which is not worth a compiler's time.
    context = Context(config, device, peers, resumed_model=record["model"])
    with _writer(context, checkpoint, record) as (write, model):
        log.info(f"Writing step {record['step']}...")
        _write_folder(config, folder, write, model, record)

    size = describe_bytes(sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()))
    lines = {"checkpoint": str(checkpoint), "model": f"{_describe(config)}, {size}", "folder": str(folder)}
    if upload:
        if _is_adapter(config) and Path(config.model.path).expanduser().is_dir():
            log.warning("The adapter names a base that is only on this machine. merge=true gives a whole model.")
        log.info(f"Uploading {size}...")
        address = upload.send(folder, message=f"Add step {record['step']} of {config.algo.name}")
        lines["hub"] = f"{address}, {'private' if settings.private else 'public'}"
    show_plan(lines | dict(notes))


@contextlib.contextmanager
def _writer(context: Context, checkpoint: Path, record: Record) -> Iterator[tuple[Write, Model]]:
    """Give the function that fills a folder, and the model for its structure."""
    reader = tensor_files.TensorReader(checkpoint / ACTOR)
    tokenizer = record["model"].get(checkpoint_record.TOKENIZER)
    if tokenizer:
        tokenizer_record.restore(context.model, tokenizer)
        context.model.fetch()
        model = _build(context, lambda: context.model.policy(temperature=1.0, longest=1))
        weights = StoredActor(model, reader).weights(ACTOR)
        yield functools.partial(save_language_model, context.model, model.hf_model, weights), model
        return

    # Only the algorithm knows what to write, and it reads its data as it is built.
    with open_algorithm(context) as algorithm:
        model = _build(context, algorithm.roles()[ACTOR].build)
        with algorithm.writer(cast(Engine, StoredActor(model, reader))) as write:
            yield write, model


def _build(context: Context, build: Callable[[], Model]) -> Any:
    """Return the actor on placeholders."""
    config = context.config
    if config.algo.needs.includes("language_model"):
        if context.model.loader.has_quantized_files and config.export.dtype != "fp32":
            raise ConfigError(
                f"The files of {config.model.path} are quantized, and cannot be rounded. Leave out dtype."
            )
        context.model.leave_nf4_to_engine()  # Quantizing would load the whole base.
    return build()


def _write_folder(config: Config, folder: Path, write: Write, model: Model, record: Record) -> None:
    """Give the model its place only once it is whole."""
    # A folder that exists is never replaced. It may be private, a mount, or where the user's shell is.
    exists = folder.exists()
    with atomic.scratch_at(folder / run_folder.SCRATCH if exists else atomic.partial_of(folder)) as scratch:
        write(scratch)
        training_note.write(scratch, config, training_note.of_checkpoint(record["step"], record["files"]))
        merged = scratch / "merged"
        result = merged if config.export.merge and merged.exists() else scratch
        if config.export.dtype != "fp32":
            dtype = rounding.DTYPES[config.export.dtype]
            kept = rounding.kept_in_fp32(getattr(model, "hf_model", None), dtype)
            for part in {result, merged}:
                rounding.round_model(part, dtype, kept)
        atomic.make_durable(result)
        run_folder.require_empty("to", folder)  # Writing a large model takes long enough for this to have changed.
        if exists:
            atomic.move_into(result, folder)
        else:
            atomic.publish(result, folder)


def _is_adapter(config: Config) -> bool:
    return config.model.lora.is_on and not (config.export.merge or config.algo.needs.score_head)


def _describe(config: Config) -> str:
    if not _is_adapter(config):
        form = "with its adapter merged" if config.model.lora.is_on else "whole"
    elif config.model.lora.merge:
        form = "an adapter, and the whole model in merged/"
    else:
        form = "an adapter"
    return f"{form}, {config.export.dtype}"
