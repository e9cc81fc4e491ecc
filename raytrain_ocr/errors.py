"""Failures that are shown as one message, without a traceback."""


class InputError(Exception):
    """A mistake in the config or the data. The message names the place and the fix."""


class RunError(Exception):
    """A run that could not go on, though its config and data are sound."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
