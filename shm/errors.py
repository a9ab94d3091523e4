"""The errors that Strata raises on purpose. They live in the lowest layer, where all can use them."""


class StrataError(Exception):
    """A run failed. The command exits with 1."""


class InputError(StrataError):
    """A config, model file or request was refused. The command exits with 2."""

    def __init__(self, message: str, code: str = "invalid_input") -> None:
        super().__init__(message)
        self.code = code
