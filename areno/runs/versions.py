"""The versions of the libraries that decide a run's result. Imports none of them."""

from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

LIBRARIES = ("torch", "triton", "transformers", "peft", "accelerate")


def installed(packages: tuple[str, ...]) -> dict[str, str]:
    """The version of each of them that is installed."""
    found = {}
    for package in packages:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found
