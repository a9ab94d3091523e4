"""What programs call. The names here are the public API."""

from strata.pipeline.config import Config
from strata.pipeline.engine import Engine
from strata.pipeline.results import Result
from strata.shm.errors import InputError, StrataError

__all__ = ["Config", "Engine", "InputError", "Result", "StrataError"]
