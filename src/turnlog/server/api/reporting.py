"""The operations that tell operators what was spent, and how turns went."""

from typing import Annotated

from msgspec import Meta, Struct

from turnlog import Report, Usage
from turnlog.reports.query import recent_days
from turnlog.server.api.operation import CSV, Call, Operations

operations = Operations()

Moment = Annotated[str, Meta(description="Unix seconds, or an ISO date or time, by default UTC.")]


class Period(Struct):
    since: Moment | None = None
    until: Moment | None = None


class LabeledPeriod(Period):
    label: Annotated[str, Meta(description="`name:value`. It may be repeated.")] | None = None


class Grouping(LabeledPeriod):
    by: Annotated[
        str, Meta(description="Any of day, model, purpose, tool and label:NAME, with commas.")
    ] = "day"


class Spending(Struct):
    """Tokens, and their `cost` in dollars, which is null if any request has no known price.

    Any `cut_off_requests` may have cost more than is counted.
    """

    input_tokens: int
    output_tokens: int
    cached_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int
    requests: int
    cost: float | None
    cut_off_requests: int


@operations.at("GET", "/usage")
async def get_usage(call: Call, query: LabeledPeriod) -> Spending:
    """Add up what all sessions have spent. Only for operators."""
    call.require_operator("see what was spent")
    return _spending(
        await call.agent.usage(
            user=call.scope, labels=call.labels, since=query.since, until=query.until
        )
    )


@operations.at("GET", "/sessions/{session}/usage")
async def get_session_usage(call: Call, query: Period) -> Spending:
    """Add up what a session has spent. Only for operators."""
    call.require_operator("see what was spent")
    return _spending(await call.agent.usage(**call.where, since=query.since, until=query.until))


@operations.at("GET", "/report")
async def get_report(call: Call, query: Grouping) -> Report:
    """Report on turns, spending, tools and ratings; by default for 30 days. Only for operators."""
    call.require_operator("see reports")
    since = query.since or recent_days(query.until, await call.agent.now())
    by = ",".join(call.request.query_params.getlist("by") or [query.by])
    return await call.agent.report(
        by, user=call.scope, labels=call.labels, since=since, until=query.until
    )


@operations.at("GET", "/report.csv")
async def get_report_csv(call: Call, query: Grouping) -> CSV:
    """The same report, as a file for a spreadsheet."""
    report: Report = await get_report(call, query)
    return CSV(report.to_csv(), headers={"Content-Disposition": "attachment; filename=report.csv"})


def _spending(usage: Usage) -> Spending:
    return Spending(*usage.counts, usage.cost, usage.cut_off_requests)
