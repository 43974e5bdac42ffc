"""An action head trained by flow matching, as in vision-language-action models."""

import torch
from torch import Tensor, nn


class ActionHead(nn.Module):
    """Learns the velocity that carries noise to a trajectory, given what was observed."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        actions = batch["actions"]  # [rows, steps, 2]
        is_real = batch["is_real"]  # [rows, steps], false for padding
        noise = torch.randn_like(actions)
        time = torch.rand(len(actions), 1, 1, device=actions.device)
        points = torch.lerp(noise, actions, time)
        target = actions - noise
        error = (self.velocity(points, time, batch["observation"]) - target)[is_real]
        count = is_real.sum() * actions.shape[-1]
        # Sums and a count, not means: the trainer divides by the count of the whole batch, on all ranks.
        return error.square().sum(), count, {"absolute_error": error.abs().sum()}

    def velocity(self, points: Tensor, time: Tensor, observation: Tensor) -> Tensor:
        """Return the velocity at each of the points. Both are [rows, steps, 2]."""
        rows, steps, _ = points.shape
        position = torch.arange(steps, device=points.device)[None, :, None] / 16
        context = [part.expand(rows, steps, -1) for part in (time, position, observation[:, None])]
        return self.network(torch.cat([points, *context], dim=-1))


def mlp(width: int, depth: int) -> nn.Module:
    """Map a point (2), the time, the step and an observation (5) to a velocity (2)."""
    layers: list[nn.Module] = []
    inputs = 9
    for _ in range(depth):
        layers += [nn.Linear(inputs, width), nn.SiLU()]
        inputs = width
    return nn.Sequential(*layers, nn.Linear(inputs, 2))
