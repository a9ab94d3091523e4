"""Dequantizes with code from outside the project, and measures the distance to an oracle's rows."""

import ctypes

import gguf
import numpy as np
import pytest


def dequantize(data, type_name):
    if type_name != "Q2_0":
        return gguf.dequantize(data, gguf.GGMLQuantizationType[type_name])
    llama = pytest.importorskip("llama_cpp.llama_cpp", reason="only llama-cpp-python knows Q2_0")
    values = np.empty((len(data), data.shape[1] // 18 * 64), np.float32)
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (data, values))
    llama._lib.dequantize_row_q2_0(*pointers, ctypes.c_int64(values.size))
    return values


def row_errors(found, expected):
    expected = expected.astype(np.float32)
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
