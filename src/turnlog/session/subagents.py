"""What a parent learns of its sub-agent's calls, however the sub-agent ends."""

from turnlog.session.entries import Settled
from turnlog.session.state import State


def with_account(entry: Settled, state: State) -> Settled:
    """A sub-agent's result, with what ran or was cut off in it. Its own words may say anything."""
    result, child, notes = entry.result, state.turn, []
    if child.done and (result.status != "ok" or result.withheld):
        notes.append(f"It had run {', '.join(child.done)}, and that stands.")
    if child.cut_off:
        names = ", ".join(dict.fromkeys(name for name, _ in child.cut_off))
        notes.append(f"Cut off within this call, and may or may not have happened: {names}.")
    if result.status == "error" and child.cut_off:
        why = result.output if isinstance(result.output, str) else None
        result = result.replace(status="unknown", output=None, reason=why, withheld=False)
    if result.status == "error" and isinstance(result.output, str):
        result = result.replace(output=" ".join([result.output, *notes]))
    elif notes:
        why = f"{result.reason.removesuffix('.')}. " if result.reason else ""
        result = result.replace(reason=why + " ".join(notes))
    cut_off, unresolved = tuple(child.cut_off), tuple(state.unresolved.values())
    return entry.replace(result=result, cut_off=cut_off, done=(*child.done,), unresolved=unresolved)
