"""The one error that start-up raises for things an operator can fix."""


class StartupError(RuntimeError):
    """The server cannot start as asked. The message says what to change."""
