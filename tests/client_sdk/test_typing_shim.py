"""The shim's `NamedTuple` behaves as that of `typing`, which type checkers assume."""

import pickle
import typing

import pytest

from client_sdk import Status, typing_shim


@pytest.mark.parametrize("module", [typing, typing_shim])
def test_named_tuple_has_fields_defaults_and_methods(module):
    class Interval(module.NamedTuple):
        """A docstring."""

        start: int
        stop: int = 10

        @property
        def length(self):
            return self.stop - self.start

    interval = Interval(3)
    assert (interval, interval._asdict()) == ((3, 10), {"start": 3, "stop": 10})
    assert (interval.length, interval._replace(stop=4).length) == (7, 1)
    assert (repr(interval), Interval.__doc__) == ("Interval(start=3, stop=10)", "A docstring.")
    for name in ("stop", "undeclared"):
        with pytest.raises(AttributeError):
            setattr(interval, name, 1)


def test_named_tuple_can_be_pickled():
    status = Status(True, None, 0, 1, [], None)
    assert pickle.loads(pickle.dumps(status)).left == 1
