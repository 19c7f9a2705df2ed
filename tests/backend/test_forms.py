from typing import NamedTuple

import numba
import numpy as np
import pytest

from mmlppl.backend.forms import Count, Indices, Matrix, Number, Vector, pack_record
from mmlppl.backend.loops import build_unpacker
from mmlppl.families.mixture import fast as mixture
from mmlppl.families.ppca import fast as ppca


class Inner(NamedTuple):
    indices: Indices
    count: Count


class Record(NamedTuple):
    table: Matrix
    size: Number
    nothing: Vector
    inner: Inner
    no_rows: Matrix
    last: Vector


def test_unpacking_inverts_packing():
    inner = Inner(np.array([4, 1]), 7)
    record = Record(np.arange(6.0).reshape(3, 2).T, 0.5, np.empty(0), inner, np.empty((0, 3)), np.ones(1))
    unpack = build_unpacker(Record)
    unpacked = numba.njit(lambda packed: unpack(packed, 0))(pack_record(record))
    actual_fields, expected_fields = ([*outer._replace(inner=0), *outer.inner] for outer in (unpacked, record))
    for actual, expected in zip(actual_fields, expected_fields, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    with pytest.raises(TypeError, match="Record.size has 1 dim"):
        pack_record(record._replace(size=np.ones(2)))


def test_each_fast_form_has_a_distinct_cache_key():
    assert len({family.LOOPS.cache_key for family in (mixture, ppca)} - {None}) == 2


def test_loops_outside_the_package_have_no_cache_key():
    assert ppca.LOOPS._replace(record=Record).cache_key is None
