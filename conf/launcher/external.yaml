# For a process that a platform's torchrun has started.
name: external
_target_: launchers.external.External
