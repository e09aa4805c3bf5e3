"""A store of each kind that outlives a process, with a way to search all that it holds."""

import pytest

from tests.privacy.database import Database


@pytest.fixture
def database(shared_store_url, tmp_path):
    return Database(shared_store_url, tmp_path)


@pytest.fixture
def file(sqlite_url, tmp_path):
    return Database(sqlite_url, tmp_path)
