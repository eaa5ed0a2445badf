import numpy as np
import pytest
from scipy import sparse

from pagestore import FormatError, UnsupportedValueError, state_hash
from tests.values.exact import assert_same, round_trip


def check(matrix):
    loaded = round_trip(matrix)
    assert state_hash(loaded) == state_hash(matrix)
    assert (type(loaded), loaded.shape, loaded.nnz) == (type(matrix), matrix.shape, matrix.nnz)
    for name in ("data", "indices", "indptr", "coords", "offsets", "rows"):
        assert_same(getattr(matrix, name, None), getattr(loaded, name, None))
    assert_same(matrix.toarray(), loaded.toarray())
    return loaded


@pytest.mark.parametrize("form", ["csr", "csc", "bsr", "coo", "dia", "dok", "lil"])
@pytest.mark.parametrize("kind", ["matrix", "array"])
def test_every_format(form, kind):
    cls = getattr(sparse, f"{form}_{kind}")
    for dtype in (np.float32, complex, bool):
        check(cls(np.triu(np.arange(24).reshape(4, 6)).astype(dtype)))
    check(cls((3, 2)))


@pytest.mark.parametrize("cls", [sparse.coo_array, sparse.dok_array, sparse.csr_array])
def test_one_dimension(cls):
    check(cls(np.array([0, 1.5, 0])))


def test_order_duplicates_explicit_zeros_and_wide_indices_are_kept():
    data, columns = np.array([1.0, 0.0, 2.0]), np.array([2, 0, 2])
    matrix = sparse.csr_matrix((data, columns, [0, 3]))
    matrix.indices, matrix.indptr = columns, np.array([0, 3])
    assert not check(matrix).has_canonical_format
    check(sparse.coo_array((data, ([0, 0, 0], columns))))


def test_a_transpose_still_shares_its_data():
    matrix = sparse.csr_array(np.ones((90, 90)))
    loaded, transposed = round_trip([matrix, matrix.T])
    loaded.data[1] = 5
    assert transposed[1, 0] == 5


def test_attributes_and_broken_indices_are_refused():
    matrix = sparse.csr_array(np.eye(2))
    matrix.note = 1
    with pytest.raises(UnsupportedValueError, match="'note'"):
        state_hash(matrix)
    del matrix.note
    matrix.indices[0] = 99
    with pytest.raises(FormatError, match="csr_array"):
        round_trip(matrix)
