import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def corpus():
    """Return the directory of third-party captures and logs, read in place."""
    directory = os.environ.get("CISA_CORPUS")
    if not directory:
        pytest.skip("CISA_CORPUS is not set")
    return Path(directory)
