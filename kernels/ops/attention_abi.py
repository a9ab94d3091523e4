"""The structs of attention_args.h, field by field."""

from ctypes import Structure, c_float, c_int, c_int64, c_void_p

from strata.kernels.abi import fields

PARTIAL_TAIL = 4
INDEX_ROWS = 256
MAX_INDEX_HEADS = 16


class Rope(Structure):
    _fields_ = fields((c_void_p, "table"), (c_int, "dims adjacent_pairs"))


class Resident(Structure):
    _fields_ = fields((c_void_p, "blocks tags"), (c_int, "places shift first_tag unused"))


class AttentionArgs(Structure):
    _fields_ = fields(
        (Rope, "rope"),
        (Resident, "resident"),
        (c_void_p, "queries keys new_values query_gain key_gain page_table chosen cache"),
        (c_void_p, "partials values blocks"),
        (c_int64, "page_stride"),
        (c_int, "heads kv_heads head_dim slot_pages row_pages budget int8"),
        (c_float, "epsilon scale"),
    )


class IndexArgs(Structure):
    _fields_ = fields(
        (Rope, "rope"),
        (c_void_p, "queries pooled query_gain key_gain page_table keys scores chosen"),
        (c_int64, "index_stride"),
        (c_int, "heads dim slot_pages budget"),
        (c_float, "epsilon"),
    )
