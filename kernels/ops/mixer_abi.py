"""The structs of mixer_args.h, field by field."""

from ctypes import Structure, c_float, c_int, c_int64, c_void_p

from strata.kernels.abi import fields

TAPS = 4


class ActivateArgs(Structure):
    _fields_ = fields(
        (c_void_p, "x y gain row_gate values blocks"),
        (c_int, "width streams head_dim silu outputs_only"),
        (c_float, "x_scale epsilon"),
    )


class StreamsArgs(Structure):
    _fields_ = fields(
        (c_void_p, "x added weights gain values blocks"),
        (c_int, "width streams added_streams replaces outputs_only"),
        (c_float, "input_scale weight_scale epsilon"),
    )


class AgreementArgs(Structure):
    _fields_ = fields((c_void_p, "a b out"), (c_int, "width streams"))


class GatherArgs(Structure):
    _fields_ = fields((c_void_p, "source target"), (c_int, "width outputs_only"))


class ConvolveArgs(Structure):
    _fields_ = fields(
        (c_void_p, "x taps out history journal"),
        (c_int64, "state_stride"),
        (c_int, "channels dilation silu unit_channels head_dim"),
    )


class DeltaArgs(Structure):
    _fields_ = fields(
        (c_void_p, "mixed decays strengths rates biases out matrices journal"),
        (c_int64, "state_stride"),
        (c_int, "key_heads heads dim"),
    )
