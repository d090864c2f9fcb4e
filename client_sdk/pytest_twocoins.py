"""The pytest plugin that provides the `twocoins` fixture. It is installed as a top-level module.

pytest loads it for every project in the environment, and a project may have its own `client_sdk`
package. That name is therefore imported only when a test requests the fixture.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from client_sdk.testing import Capture


@pytest.fixture
def twocoins() -> Iterator["Capture"]:
    """Capture the app's telemetry in memory for the duration of a test."""
    from client_sdk.testing import capture

    with capture() as captured:
        yield captured
