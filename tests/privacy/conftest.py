"""A store of each kind that outlives a process, with a way to search all that it holds."""

import pytest

from tests.privacy.database import Database


@pytest.fixture
def database(shared_store_url):
    return Database(shared_store_url)


@pytest.fixture
def file(sqlite_url):
    return Database(sqlite_url)
