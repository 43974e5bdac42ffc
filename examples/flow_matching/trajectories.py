"""Generated reaching movements: a smooth path from a start to a goal, in 8 to 16 steps."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, IterableDataset

Row = dict[str, Tensor]


def reach(generator: torch.Generator | None = None) -> Row:
    """Return a random movement: its `actions` as [steps, 2], and an `observation` of its ends and length."""
    start, goal = torch.rand(2, 2, generator=generator) * 4 - 2
    steps = int(torch.randint(8, 17, (), generator=generator))
    progress = (1 - torch.linspace(0, torch.pi, steps).cos()[:, None]) / 2
    observation = torch.cat([start, goal, torch.tensor([steps / 16])])
    return {"observation": observation, "actions": start.lerp(goal, progress)}


class Recorded(Dataset[Row]):
    """A fixed set of movements."""

    def __init__(self, size: int, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        self._rows = [reach(generator) for _ in range(size)]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        return self._rows[index]


class Endless(IterableDataset[Row]):
    """A stream of new movements."""

    def __iter__(self) -> Iterator[Row]:
        while True:
            yield reach()  # The trainer seeds torch for each row.


def collate(rows: list[Row]) -> Row:
    """Pad the movements to one length, and mark which steps are real."""
    actions = [row["actions"] for row in rows]
    return {
        "observation": torch.stack([row["observation"] for row in rows]),
        "actions": pad_sequence(actions, batch_first=True),
        "is_real": pad_sequence([torch.ones(len(one), dtype=torch.bool) for one in actions], batch_first=True),
    }
