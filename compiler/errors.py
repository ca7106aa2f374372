"""The errors that padc raises. This module imports nothing, so every layer may use it."""


class Error(Exception):
    """The base of every error that padc raises. Its text is written for the user."""


class InternalError(Error):
    """A fault of the compiler's, not of its input. The text says how to replay it."""
