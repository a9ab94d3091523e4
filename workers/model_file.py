"""How a worker reads the model."""

from strata.model.gguf.reader import GgufFile
from strata.model.gguf.weight_file import inherit
from strata.workers.specs import RunSpec


def open_model(run: RunSpec) -> GgufFile:
    """The files that the supervisor opened, even if their paths have since been replaced or deleted."""
    return GgufFile(run.model_path, run.mtp_path, inherit(run.descriptors) if run.descriptors else None)
