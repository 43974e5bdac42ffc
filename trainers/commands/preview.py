"""`preview`: the first rows, as the model will see them."""

from collections.abc import Mapping

from trainers.algorithms.context import Context
from trainers.commands.build import open_algorithm
from trainers.config.schema import Config
from trainers.devices import Device
from trainers.distributed.peers import Peers
from trainers.reporting.console import show_plan
from trainers.run import stage_record


def run(config: Config, device: Device, peers: Peers, notes: Mapping[str, str]) -> None:
    context = Context(config, device, peers)
    with open_algorithm(context, needs_weights=False) as algorithm:
        if config.train.stage_from:
            algorithm.begin_stage(stage_record.read(config)["algorithm"])
        found = algorithm.preview(config.preview_rows)
        show_plan({**algorithm.plan(), **notes})
        found.show(context.model.tokenizer)
