"""Errors, with their HTTP status and their body in each API's shape."""

from typing import Any

from strata.shm.errors import InputError, StrataError

CONTEXT_EXCEEDED = "context_length_exceeded"
THREAD_NOT_FOUND = "thread_not_found"

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large"}


class Rejection(StrataError):
    """An error that has its own HTTP status."""

    def __init__(self, status: int, message: str, code: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def bad_parameter(parameter: str | None, message: str, code: str = "invalid_input") -> InputError:
    return InputError(message, code, parameter)


def unsupported(parameter: str, what: str | None = None) -> InputError:
    return bad_parameter(parameter, f"{what or parameter} is not supported", "unsupported_parameter")


def context_exceeded(prompt_tokens: int, context: int) -> InputError:
    """Agents shorten their history only when they recognize the message. Each client looks for one of
    "prompt is too long: N tokens > M", "exceeds the context window" and "maximum context length is N"."""
    message = (
        f"prompt is too long: {prompt_tokens} tokens > {context - 1} maximum, so it exceeds the context "
        f"window. This model's maximum context length is {context} tokens, set by model.context"
    )
    return InputError(message, CONTEXT_EXCEEDED)


def status_of(error: StrataError) -> int:
    if isinstance(error, Rejection):
        return error.status
    if isinstance(error, InputError):
        return 400
    return 500 if hasattr(error, "code") else 503  # only an engine that is gone gives no code


def openai_error(error: StrataError) -> dict[str, Any]:
    status = status_of(error)
    details = {
        "message": str(error),
        "type": _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error"),
        "param": getattr(error, "parameter", None),
        "code": getattr(error, "code", "engine_failed"),
    }
    return {"error": details}


def anthropic_error(error: StrataError) -> dict[str, Any]:
    status = status_of(error)
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    body: dict[str, Any] = {"type": kind, "message": str(error)}
    if getattr(error, "code", None) == THREAD_NOT_FOUND:
        body["details"] = {"error_code": THREAD_NOT_FOUND}
    return {"type": "error", "error": body}
