"""An action head trained by flow matching, as in vision-language-action models."""

import torch
from torch import Tensor, nn


class ActionHead(nn.Module):
    """Learns the velocity that carries noise to a trajectory, given what was observed."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        actions, is_real = batch["actions"], batch["is_real"]
        noise, time = torch.randn_like(actions), torch.rand(len(actions), 1, 1, device=actions.device)
        velocity = self.velocity(torch.lerp(noise, actions, time), time, batch["observation"])
        error = (velocity - (actions - noise))[is_real]
        # Sums and a count, not means: the trainer divides by the count of the whole batch, on all ranks.
        return error.square().sum(), is_real.sum() * actions.shape[-1], {"absolute_error": error.abs().sum()}

    def velocity(self, points: Tensor, time: Tensor, observation: Tensor) -> Tensor:
        rows, steps, _ = points.shape
        place = torch.arange(steps, device=points.device)[None, :, None] / 16
        context = [part.expand(rows, steps, -1) for part in (time, place, observation[:, None])]
        return self.network(torch.cat([points, *context], dim=-1))


def mlp(width: int, depth: int) -> nn.Module:
    """From a point (2), the time, the step and an observation (5) to a velocity (2)."""
    sizes = [9, *[width] * depth]
    hidden = [layer for size in sizes[:-1] for layer in (nn.Linear(size, width), nn.SiLU())]
    return nn.Sequential(*hidden, nn.Linear(sizes[-1], 2))
