"""The routers of a mixture of experts."""

from typing import Any

import torch


def find_routers(model: torch.nn.Module) -> dict[str, int]:
    """Return the name of each router, and the index of the logits among its outputs.

    A family says which modules these are, for transformers' own balancing loss.
    """
    routers: dict[str, int] = {}
    for prefix, owner in model.named_modules():
        declared: Any = (getattr(owner, "_can_record_outputs", None) or {}).get("router_logits") or []
        for recorder in declared if isinstance(declared, list) else [declared]:
            kind = getattr(recorder, "target_class", recorder)
            place = getattr(recorder, "layer_name", None) or ""
            for name, module in owner.named_modules(prefix=prefix):
                if isinstance(kind, type) and isinstance(module, kind) and place in name:
                    routers.setdefault(name, getattr(recorder, "index", 0))
    return routers
