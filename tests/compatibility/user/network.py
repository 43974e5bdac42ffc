"""A module and a dataset for algo=custom."""

import torch

FEATURES = 4


class Network(torch.nn.Module):
    """It has running statistics, an embedding and dropout.

    bitsandbytes keeps 8-bit moments only for a tensor of 4096 elements or more. A wide network pads its input with
    zeros to get one, which takes no room in an archive.
    """

    def __init__(self, width=FEATURES):
        super().__init__()
        self.offsets = torch.nn.Embedding(2, FEATURES)
        self.norm = torch.nn.BatchNorm1d(FEATURES)
        self.weight = torch.nn.Parameter(torch.zeros(FEATURES, width))

    def forward(self, batch):
        inputs = self.norm(batch["x"]) + self.offsets(batch["kind"])
        inputs = torch.nn.functional.dropout(inputs, 0.25, self.training)
        inputs = torch.nn.functional.pad(inputs, (0, self.weight.shape[1] - FEATURES))
        errors = inputs @ self.weight.T - batch["y"]
        return errors.square().sum(), errors.numel()


class Points(torch.utils.data.Dataset):
    """Each row is drawn from the random stream that the trainer seeds for it."""

    def __len__(self):
        return 10

    def __getitem__(self, index):
        x = torch.rand(FEATURES) + index / 4
        return {"x": x, "kind": index % 2, "y": x.flip(0)}
