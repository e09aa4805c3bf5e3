"""What the desk can do. The customer is always the session's user, never one that a model names."""

from datetime import date, timedelta
from typing import Any

from turnlog import Context, Gate, NotDone, OutcomeUnknown, ToolError, tool

from .systems import BAG_CENTS, Airline, Booking, Receipt

HOUR = 3600
FOLLOW_UP_AFTER = timedelta(days=3)


@tool(idempotent=True)
async def list_bookings(ctx: Context[Airline]) -> list[Booking]:
    """List the customer's bookings."""
    return list(ctx.deps.bookings(ctx.user).values())


async def find_receipt(ctx: Context[Airline], args: dict[str, Any]) -> Receipt:
    """Finds out what became of a call that was cut off. Its id was the transaction's reference."""
    if receipt := ctx.deps.receipts.get(ctx.call_id):
        return receipt
    raise NotDone


def refund_terms(ctx: Context[Airline], args: dict[str, Any]) -> str:
    booking = live_booking(ctx, args["code"])
    return f"Cancel {booking.code}, {booking.route}, and refund {dollars(booking.fare_cents)}?"


@tool(
    background=True,
    approval=[
        Gate("user", when=refund_terms, expires_in=24 * HOUR),
        Gate("supervisor", when=refund_terms, remind_after=4 * HOUR),
    ],
    reconcile=find_receipt,
)
async def refund(ctx: Context[Airline], code: str) -> Receipt:
    """Cancel a booking and refund its fare, once the customer and a supervisor have agreed."""
    booking = live_booking(ctx, code)
    await ctx.schedule(  # first, so that no crash comes between a refund and its follow-up
        f"If the refund for {code} was made, ask the customer whether it has arrived.",
        after=FOLLOW_UP_AFTER,
        key=f"refund {code}",
    )
    return ctx.deps.cancel(ctx.user, booking.code, ctx.call_id)


@tool(resumable=True, reconcile=find_receipt)
async def change_flight(ctx: Context[Airline], code: str, day: date) -> Receipt | str:
    """Move a booking to another day. This tells the customer the fee, and asks for their yes."""
    booking = live_booking(ctx, code)
    if day < date.today():
        raise ToolError(f"{day} is in the past.")
    # The body is entered again with the answer. As a step, the fee stays the one that was shown.
    fee = await ctx.step("quote", lambda: booking.change_fee_cents)
    question = f"Moving {code} to {day} costs {dollars(fee)}. Go ahead?"
    if not await ctx.input(question, bool, expires_in=HOUR):
        return "The customer said no, so the booking is unchanged."
    return await ctx.step("move", ctx.deps.move, ctx.user, code, day, fee, ctx.call_id)


def bag_terms(ctx: Context[Airline], args: dict[str, Any]) -> str:
    return f"Pay {dollars(BAG_CENTS)} for a bag on {live_booking(ctx, args['code']).code}?"


@tool(approval=Gate("user", when=bag_terms), reconcile=find_receipt)
async def add_bag(ctx: Context[Airline], code: str) -> Receipt:
    """Add a checked bag to a booking, and charge the customer's card for it."""
    try:
        return ctx.deps.add_bag(ctx.user, live_booking(ctx, code).code, ctx.call_id)
    except ConnectionError as error:  # the card may have been charged all the same
        raise OutcomeUnknown(str(error)) from error


def live_booking(ctx: Context[Airline], code: str) -> Booking:
    booking = ctx.deps.bookings(ctx.user).get(code)
    if booking is None or booking.cancelled:
        raise ToolError(f"The booking {code} does not exist, or has been cancelled.")
    return booking


def dollars(cents: int) -> str:
    return f"${cents / 100:.2f}"
