"""The exception that the command line prints without a traceback."""


class CisaError(Exception):
    """A failure that the user can fix. Its message is one line that names the cause."""


class NotFoundError(CisaError):
    """The incident, note, silence or block that a request names does not exist."""
