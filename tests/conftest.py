import os
import signal

import jax
import pytest
from hypothesis import settings

os.environ.setdefault("MPLBACKEND", "Agg")
# A background job starts with Ctrl-C ignored, and the tests of interrupts would see none.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """Thousands of compiled programs in one process run out of memory mappings."""
    yield
    jax.clear_caches()
