"""Which names can be those of a repository on the Hugging Face Hub."""

from pathlib import Path


def is_hub_id(name: str) -> bool:
    """Return whether a name that is no folder could be a repository's."""
    return not Path(name).expanduser().exists() and is_repo_id(name)


def is_repo_id(name: str) -> bool:
    """Return whether the hub would accept this as a repository's name. The hub is not asked."""
    # Imported late, so that a run on local files does not wait for it.
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True
