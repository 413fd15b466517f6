"""Errors meant for the user. Their text names the cause and the next step."""


class OracleError(Exception):
    """The work could not be done. Commands print the text and exit with 1."""


class UsageError(OracleError):
    """The request itself is wrong. Commands print the text and exit with 2."""
