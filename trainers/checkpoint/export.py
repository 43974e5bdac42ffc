"""final/: the trained model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from trainers.checkpoint.files import replacing
from trainers.engines.base import ACTOR, Engine


def export(folder: Path, engine: Engine, save: Callable[[Any, dict[str, Tensor], Path], None]) -> None:
    """`save` is given the actor, its trained weights in fp32, and an empty folder."""
    is_first = engine.peers.is_first
    weights = {name: tensor.cpu() for kind, name, tensor in engine.state(ACTOR) if kind == "weight" and is_first}
    with engine.whole_model(ACTOR) as model:
        if is_first:
            with replacing(folder) as partial:
                save(model, weights, partial)
    engine.peers.wait()
