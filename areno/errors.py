"""The one error that is the user's to mend."""


class InputError(ValueError):
    """A recipe, a data file or an argument is wrong.

    The message says where, what and how to mend it. The command line prints it alone and exits with status 2.
    """
