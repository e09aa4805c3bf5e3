"""The team: a triage agent that owns each conversation, and the specialists that it hands to."""

from datetime import date
from typing import Any

from turnlog import Agent, Context, Model

from .systems import Airline
from .tools import add_bag, change_flight, list_bookings, refund

HOUSE_RULES = (
    "You work at an airline's service desk. Be brief, and answer in the customer's language. "
    "Tools ask for any consent that they need, so call them without asking first. Say that "
    "something is done only when a tool's result says so. Hand over what you have no tool for."
)


def service_desk(model: str | Model, airline: Airline, **options: Any) -> Agent[Airline]:
    """The triage agent. `options`, such as `store=` and `middleware=`, cover the whole team."""

    def member(name: str, job: str, **own: Any) -> Agent[Airline]:
        def instructions(ctx: Context[Airline]) -> str:
            return f"{HOUSE_RULES}\nYou are {name}. {job}\nToday is {date.today():%A, %Y-%m-%d}."

        return Agent(
            model,
            name=name,
            description=job,
            instructions=instructions,
            deps=lambda user, session: airline,
            **own,
        )

    flights = member(
        "flights",
        "Changes the day of a flight.",
        tools=[list_bookings, change_flight],
        handoffs=["billing"],
    )
    billing = member(
        "billing",
        "Cancels and refunds bookings, and sells checked bags.",
        tools=[list_bookings, refund, add_bag],
        handoffs=["flights"],
    )
    return member(
        "triage",
        "Greets customers, and answers questions about their bookings.",
        tools=[list_bookings],
        handoffs=[flights, billing],
        **options,
    )
