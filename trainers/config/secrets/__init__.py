"""What we write carries no secret, and is no more readable than its source.

A config passes through `redaction.hide` before it is stored, and through `redaction.shareable` before it goes into a
report or to W&B. Messages pass through `scrubbing.scrub`, and files that quote rows through `permissions.restrict`.
The true values travel to the workers in one environment variable, from which `redaction.reveal` puts them back.
"""
