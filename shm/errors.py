"""The errors that Strata raises on purpose. They live in the lowest layer, where all can use them."""


class StrataError(Exception):
    """A run failed. The command exits with 1."""


class InputError(StrataError):
    """A config, model file or request was refused. The command exits with 2."""

    def __init__(self, message: str, code: str = "invalid_input", parameter: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.parameter = parameter  # of a request, if one is to blame
        self.prompt_tokens: int | None = None  # of a prompt that is too long
