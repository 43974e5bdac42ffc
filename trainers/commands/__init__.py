"""What a worker does: a module for each command, with a `run(config, device, peers, notes)`.

`notes` are the launcher's lines for the plan, by their labels.
"""
