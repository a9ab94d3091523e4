"""The structs of types.h and op_args.h, field by field."""

from ctypes import Structure, c_float, c_int, c_int64, c_void_p
from typing import Any

from strata.kernels.exchange_view import ExchangeView

PAGE = 64
BLOCK = 4
SPAN = 256
SMALL_BATCH_ROWS = 8
MAX_LOGITS_ROWS = 64
MAX_DRAFTS = 16
MAX_ALTERNATIVES = 20
MAX_VOCABULARY = 1 << 20
MAX_EXPERTS = 1024
MAX_TOP_K = 16
MAX_HEAD_DIM = 256
MAX_HEAD_GROUP = 16
ACTIVATION_BLOCK_BYTES = 48  # for 32 values
PRIMARY, OTHER_GPU, PCIE, CPU, TIERS = range(5)


def fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class ExpertLayer(Structure):
    _fields_ = fields((c_int64, "offset blob_bytes"), (c_int, "gate_up_type down_type hidden width"))


class EmbedArgs(Structure):
    _fields_ = fields((c_void_p, "table out"), (c_int, "type width by_row"), (c_float, "scale"))


class NormArgs(Structure):
    _fields_ = fields((c_void_p, "x gain values blocks"), (c_int, "width outputs_only"), (c_float, "epsilon"))


class MatrixArgs(Structure):
    _fields_ = fields((c_void_p, "tiles operand out"), (c_int, "type rows"))


class MatmulArgs(Structure):
    _fields_ = fields(
        (MatrixArgs * 6, "matrix"),
        (c_int, "matrices columns streams outputs_only accumulate"),
        (c_float, "scale"),
    )


class RouterArgs(Structure):
    _fields_ = fields((c_void_p, "x gain matrix logits ids"))


class GateArgs(Structure):
    _fields_ = fields(
        (RouterArgs * 2, "router"),
        (c_void_p, "weights offsets"),
        (c_int, "routers layer width experts top_k"),
        (c_float, "route_prior"),
    )


class ExpertsArgs(Structure):
    _fields_ = fields(
        (ExchangeView, "exchange"),
        (ExpertLayer, "shape"),
        (
            c_void_p,
            "arena cache offsets operand ids weights predictions work lists gate_up activated products x",
        ),
        (c_int, "max_entries layer alone"),
        (c_float, "scale"),
    )


class SampleArgs(Structure):
    _fields_ = fields((c_void_p, "logits bias seen candidates samples"), (c_int, "vocabulary"))
