"""The losses of preferences. Each takes and returns one number for each pair, or under KTO for each response.

A margin is the chosen response's reward less the rejected one's.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def bradley_terry(margins: Tensor, wanted: Tensor | float = 0.0) -> Tensor:
    """Return the negative log-likelihood that the chosen response wins by `wanted`: the loss of DPO and of SimPO."""
    return -F.logsigmoid(margins - wanted)


def ipo(margins: Tensor, beta: float) -> Tensor:
    """Return the squared distance of the gap between the log-ratios from 1 / (2 beta)."""
    return ((margins - 0.5) / beta).square()


def kto(margins: Tensor) -> Tensor:
    """Return the loss of responses whose rewards lie that far on their label's side of the reference point."""
    return torch.sigmoid(-margins)


def accuracy(margins: Tensor) -> Tensor:
    """Return 1 where the order is right. A tie counts half, so that a model that cannot tell starts at 50%."""
    return (margins.sign() + 1) / 2
