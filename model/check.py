"""Every check that a model's headers allow, so that a file that cannot run is refused before its download."""

import dataclasses

from strata.model.architectures import trace_model
from strata.model.convert.blueprint import SMALLEST_LIMITS
from strata.model.gguf.reader import GgufFile
from strata.model.text.tokenizer import Tokenizer


def check_model(file: GgufFile) -> None:
    """Raises InputError for the architecture, a setting, a tensor's shape or type, or the tokenizer."""
    trace_model(file, dataclasses.replace(SMALLEST_LIMITS, mtp=False))
    Tokenizer(file)
