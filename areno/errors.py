"""The errors that a user is meant to see."""

import errno
import os


class InputError(ValueError):
    """A recipe, a data file or an argument is wrong.

    The message says where, what and how to mend it. The command line prints it alone and exits with status 2.
    """


class RunStoppedError(RuntimeError):
    """A run ended before its last step. The message says why, and what is saved."""


def is_full_disk(error: Exception) -> bool:
    """By the system's words, since safetensors and tokenizers pass on nothing else."""
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
