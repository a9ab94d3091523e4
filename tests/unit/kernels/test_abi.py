"""Python's picture of the headers is the compiler's, and a mismatch cannot go unnoticed."""

import ctypes
import subprocess

import pytest

from strata.kernels import abi, native
from strata.kernels.headers import Declarations
from strata.shm.errors import StrataError

HEADER = """// Python reads this header.
#pragma once
#include <vector>
#define EXPORT extern "C"
using u32 = unsigned;
using i64 = long long;
constexpr int WIDE = 1 << 4, HALF = WIDE / 3;  // struct NotOne {
enum Colour : short { RED, GREEN = 5, BLUE };
struct alignas(32) Inner {
  static constexpr int MOST = 3;
  short a[MOST], b;
  int twice() const { if (b) { return 2 * b; } return 0; }
};
struct Outer {
  signed char flag;
  Colour colour;
  Inner inner[2];
  alignas(64) i64 total;
  int (*call)(void* first, int second);
  const float* table;
  float grid[2][HALF + 1];
};
struct Growing {
  std::vector<int> items;
};
"""


def compiles(root, source):
    command = ["c++", "-std=c++20", "-fsyntax-only", f"-I{root}", "-xc++", "-"]
    return subprocess.run(command, input=source, text=True, capture_output=True).returncode == 0


def test_the_compiler_confirms_what_is_read_and_refuses_another_layout(tmp_path):
    (tmp_path / "shm").mkdir()
    (tmp_path / "shm/sample.h").write_text(HEADER)
    read = Declarations(tmp_path)
    assert list(read.structs) == ["Inner", "Outer"]
    assert read.constants == {"WIDE": 16, "HALF": 5, "RED": 0, "GREEN": 5, "BLUE": 6}
    outer = abi.dtype(read.structs["Outer"])
    assert outer.names == ("flag", "colour", "inner", "total", "call", "table", "grid")
    assert (outer.fields["inner"][1], outer.fields["total"][1], outer["grid"].shape) == (32, 128, (2, 6))
    assert compiles(tmp_path, read.check_source())

    (tmp_path / "shm/sample.h").write_text(HEADER.replace("a[MOST], b", "b, a[MOST]"))
    assert not compiles(tmp_path, read.check_source())
    assert Declarations(tmp_path).fingerprint != read.fingerprint


def test_a_library_built_from_other_headers_is_refused(monkeypatch):
    monkeypatch.setitem(abi.DECLARATIONS.facts, "sizeof(Row)", ctypes.sizeof(abi.Row) + 4)
    with pytest.raises(StrataError, match="built from other headers"):
        native.host.__wrapped__()


def test_a_misspelled_field_raises():
    with pytest.raises(AttributeError):
        abi.NormArgs(widht=1)
