"""fp16's small gradients vanish unless the loss is scaled up, as far as it can be without an overflow."""

from dataclasses import dataclass

import torch

INITIAL_SCALE = 2.0**16
MIN_SCALE = 2.0**-16  # A user's loss is a sum, and can need scaling down.
GROWTH_INTERVAL = 1000  # Updates without an overflow.


@dataclass
class LossScale:
    """The factor on the loss. An update that overflows is computed again at half the scale, so none is skipped."""

    value: float
    is_dynamic: bool
    good_updates: int = 0

    @classmethod
    def for_dtype(cls, dtype: torch.dtype) -> "LossScale":
        if dtype == torch.float16:
            return cls(INITIAL_SCALE, is_dynamic=True)
        return cls(1.0, is_dynamic=False)

    def back_off(self) -> bool:
        """Halve the scale after an overflow. Return False if another try cannot help."""
        if not self.is_dynamic or self.value <= MIN_SCALE:
            return False
        self.value /= 2
        self.good_updates = 0
        return True

    def record_success(self) -> None:
        self.good_updates += 1
        if self.is_dynamic and self.good_updates % GROWTH_INTERVAL == 0:
            self.value *= 2

    def state(self) -> dict[str, torch.Tensor]:
        if not self.is_dynamic:
            return {}
        return {"scale": torch.tensor([self.value, self.good_updates])}

    def load_state(self, state: dict[str, torch.Tensor]) -> None:
        """Restore what `state` returned. A run that was saved in another precision has nothing to restore."""
        if self.is_dynamic and state:
            value, good_updates = state["scale"].tolist()
            self.value = value
            self.good_updates = int(good_updates)
