"""The package's exceptions."""


class ExportError(Exception):
    """The model does something that a .lockstep file cannot keep. The message says what to do."""
