"""The struct Exchange of exchange.h, field by field."""

from ctypes import Structure, c_int, c_int64, c_short, c_void_p


class ExchangeView(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("header", "mailboxes", "tiers", "entries", "operands", "results")),
        *((name, c_void_p) for name in ("helper_queues", "hub", "recording")),
        *((name, c_int64) for name in ("mailbox_bytes", "spin_ns", "patience_ns")),
        *((name, c_int) for name in ("layers", "experts", "top_k")),
        *((name, c_short) for name in ("helpers", "peers")),
    )
