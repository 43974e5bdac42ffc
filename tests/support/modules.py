"""A user's own modules and datasets. Rows are points near a line."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

SETTINGS = [
    *("algo=custom", f"model.module._target_={Path(__file__)}:Line", "model.module.dropout=0.2"),
    *("train.steps=4", "train.batch_size=7", "train.micro_rows=2", "train.precision=fp32"),
    *("optim.lr=0.1", "optim.eps=1e-3", "logger=[]"),
]


class Line(nn.Module):
    """Only rows with a positive target count, so micro-batches have different counts."""

    def __init__(self, dropout=0.0, frozen=False, norm=None, returns="sums"):
        super().__init__()
        self.norm, self.dropout, self.returns = norm or nn.Identity(), nn.Dropout(dropout), returns
        self.layer = nn.Linear(2, 1).requires_grad_(not frozen)
        nn.init.ones_(self.layer.weight)
        nn.init.zeros_(self.layer.bias)

    def forward(self, batch):
        inputs, targets = batch
        errors = (self.layer(self.dropout(self.norm(inputs)))[:, 0] - targets)[targets > 0]
        if self.returns == "mean":
            return errors.square().mean()
        if self.returns == "detached":
            errors = errors.detach()
        return errors.square().sum(), len(errors), {"error": errors.abs().sum()}


class Choosing(nn.Module):
    """Uses one of its layers, by the micro-batch, and never the last."""

    def __init__(self, dropout):
        super().__init__()
        self.shared, self.layers = (
            nn.Linear(2, 2).requires_grad_(False),
            nn.ModuleList(nn.Linear(2, 1) for _ in range(4)),
        )

    def forward(self, batch):
        inputs, targets = batch
        layer = self.layers[int(inputs[0, 1].round().clamp(0, 2))]
        return (layer(self.shared(inputs))[:, 0] - targets).square().sum(), len(targets)


class Block(nn.Linear):
    def forward(self, hidden):
        return hidden + super().forward(hidden).tanh()


class Stack(nn.Module):
    """With a tie, a frozen layer, and a buffer that is saved and one that is not."""

    def __init__(self, dropout=0.0, width=6, depth=3):
        super().__init__()
        self.first, self.last = nn.Linear(2, width), nn.Linear(width, 2, bias=False).requires_grad_(False)
        self.blocks = nn.Sequential(*(Block(width, width) for _ in range(depth)))
        self.gain = self.same_gain = nn.Parameter(torch.rand(width))
        self.register_buffer("shift", torch.randint(2, [2]))
        self.register_buffer("mix", torch.tensor([1.0, -2.0]), persistent=False)

    def forward(self, batch):
        inputs, targets = batch
        hidden = self.blocks(self.first(inputs + self.shift) * self.gain) * self.same_gain
        return (self.last(hidden) @ self.mix - targets).square().sum(), len(targets)


def save_stack(path, **sizes):
    torch.manual_seed(5)
    save_file({key: tensor.clone() for key, tensor in Stack(**sizes).state_dict().items()}, path)
    return [f"model.module._target_={Path(__file__)}:Stack", f"model.weights={path}"]


class Points(torch.utils.data.Dataset):
    def __init__(self, size=10, shift=0.0):
        self.inputs = torch.stack([torch.linspace(-1, 2, size), torch.arange(size) % 3], dim=1)
        self.targets = self.inputs @ torch.tensor([3.0, -1.0]) + shift

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index], self.targets[index]


class Noisy(Points):
    def __getitem__(self, index):
        return self.inputs[index] + torch.randn(2) / 10, self.targets[index]


class Flowing(torch.utils.data.IterableDataset):
    def __init__(self, noisy=True):
        self.rows = Noisy() if noisy else Points()

    def __iter__(self):
        return (self.rows[index] for index in range(10))


def collate(rows, scale):
    inputs, targets = zip(*rows, strict=True)
    return torch.stack(inputs), torch.stack(targets) * scale
