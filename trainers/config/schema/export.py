"""The `export` block."""

from dataclasses import dataclass

from trainers.config.keys import Condition, Syntax, key, one_of


@dataclass
class ExportConfig:
    checkpoint: str | None = key(
        None, "This checkpoints/step-N is exported. `export RUN step=N` sets it.", syntax=Syntax.TEXT
    )
    to: str | None = key(None, "The model is written to this folder, which must be new or empty.", syntax=Syntax.TEXT)
    dtype: str = key("fp32", "The weights are rounded to this type.", valid=one_of("fp32", "bf16", "fp16"))
    merge: bool | None = key(
        None,
        "Under LoRA, true writes the merged model alone, and false the adapter alone. By default it is as in final/.",
        requires=Condition("LoRA", lambda config: config.model.lora.is_on),
    )
    hub: str | None = key(
        None, "The folder is then uploaded to this repository of the hub, as OWNER/NAME.", syntax=Syntax.TEXT
    )
    private: bool = key(
        True,
        "Only you and your organization can see that repository.",
        requires=Condition("export.hub", lambda config: config.export.hub),
    )
