import numpy as np
import pytest

from tests.support import assert_close


@pytest.mark.parametrize("pair", [(np.nan, np.nan), ({}, {}), (np.zeros(0), 1.0), (1.0, 1.1)])
def test_assert_close_can_fail(pair):
    with pytest.raises(AssertionError):
        assert_close(*pair)
