"""A user's own optimizers."""

from collections import deque

import torch


def target(name):
    return f"optim._target_={__file__}:{name}"


class Lion(torch.optim.Optimizer):
    """It treats each element on its own, which nothing but a trial shows. A soft sign keeps ties out of it."""

    def __init__(self, params, lr, beta=0.9):
        super().__init__(params, {"lr": lr, "beta": beta})

    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                state["count"] = state.get("count", 0) + 1
                average = state.setdefault("average", torch.zeros_like(parameter))
                average.lerp_(parameter.grad, 1 - group["beta"])
                parameter -= group["lr"] / state["count"] * (100 * average).tanh()
                if group["lr"] < 0.05:  # A run's rate is, and the trial's is not. So it has not seen this state.
                    total = state.setdefault("total", torch.zeros_like(parameter)).add_(parameter.grad)
                    parameter -= group["lr"] * total


class Normalized(torch.optim.Optimizer):
    """It has no state to show that it needs whole parameters."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * parameter.grad / (parameter.grad.norm() + 1e-6)


class Kitchen(torch.optim.Optimizer):
    """Every step depends on state of each form, in each place, and on random numbers."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.calls = 0

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.calls = state_dict["calls"]

    def step(self):
        self.calls += 1
        self.state["total"] = self.state.get("total", 0.0) + 0.5
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            group.setdefault("norms", []).append(sum(parameter.grad.norm().item() for parameter in group["params"]))
            rate = group["lr"] * self.state["total"] / (self.calls + group["count"] + sum(group["norms"]))
            for parameter in group["params"]:
                parameter -= rate * self._direction(parameter) * (1 + torch.rand_like(parameter))
        self.zero_grad(set_to_none=True)

    def _direction(self, parameter):
        state = self.state[parameter]
        if not state:
            large = torch.tensor(2**40 + 1)  # A cast to fp32 would make it even.
            state.update({"mode": "plain", "last": None, "history": deque(maxlen=2), 7: ({"large": large},)})
        state["history"].append(parameter.grad.clone())
        state[7][0]["large"] += 1
        direction = sum(state["history"]) * (1 + state[7][0]["large"] % 2)
        if state["last"] is not None:
            direction += state["last"]
        state["last"] = state["history"][-1] if state["mode"] == "plain" else None
        state["mode"] = {"plain": "skip", "skip": "plain"}[state["mode"]]
        return direction


class Sluggish(torch.optim.Adam):
    """Its defaults are not Adam's."""

    def __init__(self, params, lr, betas=(0.5, 0.6), eps=0.1):
        super().__init__(params, lr, betas, eps)


class Forgetful(torch.optim.SGD):
    """It counts its steps where no checkpoint looks."""

    calls = 0

    def step(self):
        self.calls += 1
        for _ in range(self.calls):
            super().step()


class Aliasing(Normalized):
    """It keeps a gradient that the engine will overwrite."""

    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * self.state[parameter].get("last", 0.0)
                self.state[parameter]["last"] = parameter.grad


class Unstorable(torch.optim.SGD):
    def step(self):
        super().step()
        self.state["generator"] = torch.Generator()
