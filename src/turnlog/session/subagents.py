"""What a parent learns of its sub-agent's calls, however the sub-agent ends."""

from turnlog.session.entries import Settled
from turnlog.session.state import State


def with_account(entry: Settled, state: State) -> Settled:
    """A sub-agent's result, with what ran or was cut off in it. Its own words may say anything."""
    result, child, notes = entry.result, state.turn, []
    cut_off, unresolved = tuple(child.cut_off), tuple(state.unresolved.values())
    unknown = [name for name, _ in cut_off] + [call.name for call in unresolved]
    has_reported = result.status == "ok" and not result.withheld
    if child.done and not has_reported:
        notes.append(f"It had run {', '.join(child.done)}, and that stands.")
    if child.failed and not has_reported:
        notes.append(f"These of its calls did not succeed: {', '.join(child.failed)}.")
    if child.handed_out and not has_reported:
        names = ", ".join(dict.fromkeys(child.handed_out))
        notes.append(f"Handed out within this call with no result, and may have run: {names}.")
    if unknown:
        names = ", ".join(dict.fromkeys(unknown))
        notes.append(f"Cut off within this call, and may or may not have happened: {names}.")
    if result.status == "error" and unknown:
        why = result.output if isinstance(result.output, str) else None
        result = result.replace(status="unknown", output=None, reason=why, withheld=False)
    if result.status == "error" and isinstance(result.output, str):
        result = result.replace(output=" ".join([result.output, *notes]))
    elif notes:
        why = f"{result.reason.removesuffix('.')}. " if result.reason else ""
        result = result.replace(reason=why + " ".join(notes))
    return entry.replace(
        result=result,
        cut_off=cut_off,
        done=(*child.done,),
        unresolved=unresolved,
        handed_out=child.handed_out,
    )
