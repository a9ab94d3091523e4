"""What programs call. The names here are the public API."""

from strata.model.text.chat import Tool
from strata.pipeline.config import Config
from strata.pipeline.engine import Engine
from strata.pipeline.results import Result
from strata.shm.errors import InputError, StrataError
from strata.workers.request import Request, SamplingParams

__all__ = ["Config", "Engine", "InputError", "Request", "Result", "SamplingParams", "StrataError", "Tool"]
