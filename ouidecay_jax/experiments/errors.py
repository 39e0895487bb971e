"""The errors that the command line shows without a traceback."""


class InputError(ValueError):
    """The user's data, settings or output directory are invalid."""


class DivergenceError(InputError):
    """A run's loss became non-finite."""
