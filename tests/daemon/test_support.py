import pytest

from tests.support import wait_until, wait_until_equal


def test_wait_until_reports_the_last_value():
    with pytest.raises(AssertionError, match=r"last value: \[\]"):
        wait_until(list, seconds=0)


def test_wait_until_equal_reports_the_expected_and_last_values():
    with pytest.raises(AssertionError, match=r"expected 2 .* last value: 1"):
        wait_until_equal(lambda: 1, 2, seconds=0)
