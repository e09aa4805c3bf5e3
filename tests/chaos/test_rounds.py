"""A short round of faults on each store, and proof that the checker can fail."""

import pytest

from chaos.faults import SERVERS
from chaos.rounds import DECK, NEED_A_SERVER, run_round
from tests.servers import NotInstalled


@pytest.mark.parametrize("store", SERVERS)
async def test_a_short_round_breaks_no_rule(store):
    try:
        report = await run_round(store, 25, seed=1)
    except NotInstalled as missing:
        pytest.skip(str(missing))
    assert not report.violations, report.examples()
    assert report.faults.keys() >= DECK.keys() - (NEED_A_SERVER if store == "sqlite" else set())
    assert report.evidence["acknowledged runs"] >= report.faults.total()


async def test_without_fencing_the_checker_fails():
    # Whether a pause falls in a turn is chance, so go on until one has.
    for seed in range(10):
        report = await run_round("sqlite", 8, seed, fenced=False)
        if report.violations:
            break
    assert report.violations
