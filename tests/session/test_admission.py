"""Every cell of the admission table gives entries that the fold takes, or a refusal."""

import pytest

from tests.session.logs import NOW, STANDINGS
from turnlog import Approve, InvalidAnswer, Message, PendingCalls, TakenOver
from turnlog.session import entries as e
from turnlog.session.admission import admit, standing_of
from turnlog.session.commands import Submit
from turnlog.session.fold import apply, fold

NEW = [Message.user("New", id="new")]
INPUTS = {
    "message": Submit("agent", NEW),
    "queued": Submit("agent", NEW, if_pending="queue"),
    "superseding": Submit("agent", NEW, if_pending="cancel"),
    "answer": Submit("agent", answers=[Approve("a")]),
    "nothing": Submit("agent"),
    "repeat": Submit("agent", NEW, key="first"),
    "due": Submit("agent", due=True),
}
BEGINS, SUPERSEDES = "began said", "settled settled ended began said"
AFTER_A_CRASH = "resumed settled ended began said"
# For each standing, what each of the inputs above writes.
WRITTEN = {
    "idle": [BEGINS, BEGINS, BEGINS, InvalidAnswer, "", "", ""],
    "unanswered": [BEGINS, BEGINS, BEGINS, InvalidAnswer, "began", "", ""],
    "woken": [BEGINS, BEGINS, BEGINS, InvalidAnswer, "began", "", "began"],
    "failed": [BEGINS, BEGINS, BEGINS, InvalidAnswer, "resumed", "resumed", ""],
    "waiting": [PendingCalls, "resumed said", SUPERSEDES, "resumed answered woken", "", "", ""],
    "overdue": [
        *[PendingCalls, "resumed settled said", SUPERSEDES, "resumed answered woken settled"],
        *["resumed settled"] * 3,
    ],
    "stalled": [*[AFTER_A_CRASH] * 3, InvalidAnswer, *["resumed"] * 3],
}


def written(log, submit):
    state, kinds = fold(log), []
    for entry in admit(state, submit, NOW, ("u", "s"), lambda *_: None).entries(state):
        apply(state, entry)
        kinds.append(type(entry).__name__.lower())
    return " ".join(kinds)


@pytest.mark.parametrize("given", INPUTS)
@pytest.mark.parametrize("standing", STANDINGS)
def test_each_input_in_each_standing(standing, given):
    log, expected = STANDINGS[standing], WRITTEN[standing][list(INPUTS).index(given)]
    assert standing_of(fold(log), NOW) == standing
    if isinstance(expected, str):
        assert written(log, INPUTS[given]) == expected
    else:
        with pytest.raises(expected):
            written(log, INPUTS[given])


@pytest.mark.parametrize("given", INPUTS)
@pytest.mark.parametrize("standing", STANDINGS)
def test_no_input_begins_a_turn_while_an_operator_has_the_session(standing, given):
    log = [*STANDINGS[standing], e.Assigned("ann")]
    if given == "answer":
        with pytest.raises((TakenOver, InvalidAnswer)):
            written(log, INPUTS[given])
    elif given in ("message", "queued", "superseding"):
        assert written(log, INPUTS[given]) == "said"
    else:
        assert "began" not in written(log, INPUTS[given])
