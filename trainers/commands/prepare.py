"""`prepare`: fetch and tokenize what a run will read, for nodes with no internet."""

import logging
from collections.abc import Mapping

from trainers.algorithms.context import Context
from trainers.commands.build import open_algorithm
from trainers.config.schema import Config
from trainers.devices import Device
from trainers.distributed.peers import Peers
from trainers.reporting.console import show_plan

log = logging.getLogger(__name__)


def run(config: Config, device: Device, peers: Peers, notes: Mapping[str, str]) -> None:
    context = Context(config, device, peers)
    with open_algorithm(context) as algorithm:
        show_plan(algorithm.plan() | {"cache": str(context.cache.folder), **notes})
    log.info("Prepared. Runs that share this cache and the hub's will not ask the hub for any of it.")
