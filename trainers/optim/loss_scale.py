"""fp16's small gradients vanish unless the loss is scaled up, as far as it can be without an overflow."""

from dataclasses import dataclass

import torch

START = 2.0**16
LOWEST = 2.0**-16  # a user's loss is a sum, and can need scaling down
GROW_AFTER = 1000  # updates without an overflow


@dataclass
class LossScale:
    """An update that overflows is computed again at half the scale, so none is skipped."""

    value: float
    is_dynamic: bool
    good_updates: int = 0

    @classmethod
    def of(cls, dtype: torch.dtype) -> "LossScale":
        return cls(START, True) if dtype == torch.float16 else cls(1.0, False)

    def back_off(self) -> bool:
        """Whether another try could help."""
        if not self.is_dynamic or self.value <= LOWEST:
            return False
        self.value, self.good_updates = self.value / 2, 0
        return True

    def succeed(self) -> None:
        self.good_updates += 1
        if self.is_dynamic and self.good_updates % GROW_AFTER == 0:
            self.value *= 2

    def state(self) -> dict[str, torch.Tensor]:
        return {"scale": torch.tensor([self.value, self.good_updates])} if self.is_dynamic else {}

    def load_state(self, state: dict[str, torch.Tensor]) -> None:
        if self.is_dynamic and state:
            self.value, self.good_updates = float(state["scale"][0]), int(state["scale"][1])
