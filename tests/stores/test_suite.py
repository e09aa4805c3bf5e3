"""One suite on every store and deployment, and on the manual's example."""

import pytest

from tests.servers import STORES
from tests.stores.manual import DictStore
from turnlog.stores import Encrypted, open_store
from turnlog.testing import StoreSuite


class TestBuiltIn(StoreSuite):
    @pytest.fixture(params=[*STORES, "cluster", "pgbouncer"])
    def store(self, request):
        return open_store(request.getfixturevalue(f"{request.param}_url"))


class TestEncrypted(StoreSuite):
    @pytest.fixture(params=["memory", "sqlite"])
    def store(self, request):
        return Encrypted(request.getfixturevalue(f"{request.param}_url"), [bytes(32)])


class TestOnlyTheRequiredMethods(StoreSuite):
    @pytest.fixture
    def store(self):
        return DictStore()


class IgnoresOwners(DictStore):
    async def append(self, key, batch):
        await super().append(key, batch.replace(owner=None))


class JoinsNames(DictStore):
    async def read(self, key, after, limit):
        first = next((other for other in self.logs if "".join(other) == "".join(key)), key)
        return await super().read(first, after, limit)


class KeepsParts(DictStore):
    async def delete(self, key):
        parts = {other: log for other, log in self.logs.items() if other.part}
        await super().delete(key)
        self.logs |= parts


@pytest.mark.parametrize(
    ("faulty", "check"),
    [
        (IgnoresOwners, StoreSuite.test_a_takeover_fences_the_old_writer_for_good),
        (JoinsNames, StoreSuite.test_names_are_any_text_and_never_collide),
        (KeepsParts, StoreSuite.test_deleting_a_session_removes_all_of_it_and_no_more),
    ],
)
def test_the_suite_fails_a_faulty_store(faulty, check):
    with pytest.raises(AssertionError, match="The store"):
        check(StoreSuite(), faulty())
