"""What the tools raise when they cannot reach a verdict."""


class EvalError(Exception):
    """The message is for the user, and needs no traceback."""
