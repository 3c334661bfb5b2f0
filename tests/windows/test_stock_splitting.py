"""Exact attention follows stock's launch, so it must not misread one."""

import ctypes

import pytest
from gguf import GGMLQuantizationType as Type

from ggml_flashrt.host.probe import Probe

UNKNOWN, UNREADABLE = 0, -1


@pytest.mark.parametrize(
    ("name", "splits"),
    [
        ("_Z18flash_attn_ext_vecILi128ELi1EL9ggml_type1ELS0_1ELb0EEvPKc", 7),
        ("_Z18flash_attn_ext_f16ILi128ELi128ELi1ELi8ELb0EEvPKc", 66),
        ("_Z18flash_attn_ext_f16IN4fast5shapeEEvPKc", UNREADABLE),
        ("_Z15flash_attn_tileILi128ELi128ELi1ELi8EEvPKc", UNKNOWN),
    ],
)
def test_a_name_that_cannot_be_read_is_told_from_another_kernel(host, name, splits):
    assert Probe(host.probe).library.frt_read_splits(name.encode(), 264, 7, 70_000) == splits


@pytest.mark.parametrize("k", [Type.F16, Type.Q8_0])
@pytest.mark.parametrize("v", [Type.F16, Type.Q4_0])
@pytest.mark.parametrize("cap", [0, 30])
def test_each_cache_type_and_a_soft_cap_have_their_own_answer(host, k, v, cap):
    shares = Probe(host.probe).library.frt_shares_splitting
    shares.restype = ctypes.c_bool
    assert shares(int(k), int(v), ctypes.c_float(cap)) == (k == v and not cap)
