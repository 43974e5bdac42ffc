"""An export on its way to the Hugging Face Hub. It only ever fills a repository that holds no model."""

from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import RepositoryNotFoundError

from trainers.config.errors import ConfigError, RunError, brief

_IN_A_NEW_REPOSITORY = {".gitattributes", "README.md"}  # The hub's own form makes these, and an export has neither.


class Upload:
    """The constructor asks the hub, so that a mistake shows before the model is written."""

    def __init__(self, name: str, is_private: bool) -> None:
        self._name = name
        self._is_private = is_private
        self._api = HfApi()
        if not get_token():
            raise ConfigError(f"hub={name} needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")
        try:
            self._check_owner()
            self._check_repository()
        except ConfigError:
            raise
        except Exception as error:  # The hub's client and the network share no base class.
            raise ConfigError(
                f"hub={name}: asking {self._api.endpoint} has failed ({brief(error)}). Check the token and the network."
            ) from error

    def send(self, folder: Path, message: str) -> str:
        """Upload the folder, and return the repository's address."""
        try:
            self._api.create_repo(self._name, private=self._is_private, exist_ok=True)
            self._check_repository()  # Writing a large model takes long enough for this to have changed.
            self._api.upload_folder(repo_id=self._name, folder_path=folder, commit_message=message)
        except Exception as error:  # As above.
            private = " --private" if self._is_private else ""
            raise RunError(
                f"{folder} is whole, but its upload has failed ({brief(error)}). "
                f"To try again: hf upload {self._name} {folder}{private}"
            ) from error
        return f"{self._api.endpoint}/{self._name}"

    def _check_owner(self) -> None:
        account = self._api.whoami()
        owners = [account["name"], *(organization["name"] for organization in account.get("orgs", []))]
        owner = self._name.partition("/")[0]
        # A fine-grained token may write to an organization that it does not list.
        is_complete = account.get("auth", {}).get("accessToken", {}).get("role") in ("read", "write")
        if is_complete and account["auth"]["accessToken"]["role"] == "read":
            raise ConfigError(f"hub={self._name} needs a token that may write, and this one may only read.")
        if is_complete and owner.lower() not in map(str.lower, owners):
            raise ConfigError(f"hub={self._name}: the token cannot write to {owner}. Choose from {', '.join(owners)}.")

    def _check_repository(self) -> None:
        try:
            found = self._api.model_info(self._name)
        except RepositoryNotFoundError:
            return
        files = sorted({file.rfilename for file in found.siblings or ()} - _IN_A_NEW_REPOSITORY)
        if files:
            raise ConfigError(f"hub={self._name} already has {files[0]}, and nothing is written over. Choose another.")
        if bool(found.private) != self._is_private:
            state, fix = ("private", "Leave out private=false") if found.private else ("public", "Add private=false")
            raise ConfigError(f"hub={self._name} exists, and is {state}. {fix}, or choose another name.")
