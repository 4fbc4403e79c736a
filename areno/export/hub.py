"""Publishing an export on the Hugging Face hub."""

from http import HTTPStatus
from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError

from areno.errors import InputError


class UploadError(RuntimeError):
    """The export is whole, and did not reach the hub."""


def reserve(name: str, *, public: bool) -> str:
    """Makes sure of an empty repository, before the slow work. Gives its full name."""
    if not get_token():
        raise InputError("--push needs a token for the hub. Run `hf auth login`, or set HF_TOKEN")
    hub = HfApi()
    try:
        try:
            return hub.create_repo(name, private=not public).repo_id
        except HfHubHTTPError as error:
            if error.response.status_code != HTTPStatus.CONFLICT:
                raise
        name = name if "/" in name else f"{hub.whoami()['name']}/{name}"
        existing = hub.model_info(name)
    except Exception as error:  # the network's errors are those of whichever HTTP library this release uses
        raise InputError(f"--push: cannot make {name} on the hub: {error}") from error
    if any(file.rfilename != ".gitattributes" for file in existing.siblings or ()):
        raise InputError(f"{name} already holds files, and an export never replaces any. Name a new repository")
    if bool(existing.private) == public:
        remedy = "private. Leave out --public" if public else "public. Add --public"
        raise InputError(f"{name} exists and is {remedy}, or name a new repository")
    return name


def upload(folder: Path, name: str) -> str:
    """Gives the model's address."""
    hub = HfApi()
    try:
        hub.upload_folder(repo_id=name, folder_path=folder, commit_message="Add the model, exported by areno")
    except Exception as error:
        raise UploadError(f"the upload to {name} failed: {error}") from error
    return f"{hub.endpoint}/{name}"
