"""A checkpoint on its way into an engine. Ranks that see its folder read their own parts; the first serves the rest."""

from collections.abc import Callable
from pathlib import Path

from safetensors.numpy import load_file
from torch import Tensor

from trainers.checkpoint import tensor_files
from trainers.config.errors import ConfigError
from trainers.distributed.peers import Peers
from trainers.engines.base import Engine
from trainers.engines.state import Needed, ReadState
from trainers.run import checkpoint_record
from trainers.run.checkpoint_record import DamagedCheckpoint, Record


def read_verified(path: Path, peers: Peers, check: Callable[[Record], None]) -> Record:
    """Return the record on every rank, or raise DamagedCheckpoint there. The ranks share out the files' checksums.

    The first rank calls `check` before any tensor is read. This needs no process group.
    """

    def read() -> tuple[Record, str]:
        try:
            record = checkpoint_record.read(path)
            check(record)
        except DamagedCheckpoint as damage:
            return {}, str(damage)
        return record, ""

    record, damage = peers.run_on_main_process(read)
    if not damage:
        files = record["files"]
        readers = peers.size if _is_seen_by_all(path, record, peers) else 1
        own = list(files)[peers.rank :: readers] if peers.rank < readers else []
        damage = peers.coordinator.first_of(_find_damage(path, {name: files[name] for name in own})) or ""
    if damage:
        raise DamagedCheckpoint(damage)
    return record


def load(path: Path, record: Record, engine: Engine, peers: Peers) -> None:
    """Give each of the engine's roles the state that the checkpoint has of it."""
    layout = record["layout"]
    if layout and layout != engine.layout:
        raise ConfigError(
            f"{path} holds 8-bit moments laid out for {layout}, which cannot be resharded for {engine.layout}. "
            "Resume with the engine and ranks that it had."
        )
    is_shared = _is_seen_by_all(path, record, peers)
    for role in engine.roles:
        if role in record["roles"]:
            folder = path / role
            engine.load_state(role, tensor_files.TensorReader(folder) if is_shared else _relay(folder, engine, peers))


def read_arrays(path: Path, record: Record, peers: Peers) -> list[tensor_files.Arrays]:
    """Return the algorithm's arrays from this rank's share of the files that have them."""
    names = tensor_files.array_files(record["files"])
    if not names:
        return []

    def share_of(rank: int) -> list[tensor_files.Arrays]:
        return [load_file(path / name) for name in names[rank :: peers.size]]

    if _is_seen_by_all(path, record, peers):
        return share_of(peers.rank)
    shares = {rank: share_of(rank) for rank in range(peers.size)} if peers.is_main_process else {}
    return peers.exchange_objects(shares, sources=[0])[0]


def _relay(folder: Path, engine: Engine, peers: Peers) -> ReadState:
    """Return a reader for ranks that do not all see the folder. The first reads, and sends to the others."""
    reader = tensor_files.TensorReader(folder) if peers.is_main_process else None

    def read(name: str, needed: Needed | None = None) -> dict[str, Tensor]:
        return peers.broadcast_tensor_dict(0, reader(name) if reader else {}, engine.device.torch_device)

    return read


def _is_seen_by_all(path: Path, record: Record, peers: Peers) -> bool:
    return not peers.coordinator.first_of(None if _can_see(path, record) else "unseen")


def _can_see(path: Path, record: Record) -> bool:
    try:
        return checkpoint_record.read(path)["files"] == record["files"]
    except DamagedCheckpoint:
        return False


def _find_damage(path: Path, checksums: tensor_files.Checksums) -> str | None:
    try:
        tensor_files.verify(path, checksums)
    except DamagedCheckpoint as damage:
        return str(damage)
    return None
