import pytest

from turnlog import Sessions


@pytest.fixture
async def sessions():
    async with Sessions("memory://") as sessions:
        yield sessions
