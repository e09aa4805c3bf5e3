"""Tables, arrays and rows that a tool returns."""

import json
import sqlite3
from dataclasses import make_dataclass

import numpy as np
import pandas as pd
import polars as pl
import pytest

from tests.kit import agent_of, results_of
from turnlog import tool
from turnlog.testing import call

ROWS = [{"sku": "M1", "qty": 2, "price": 1.5}, {"sku": "M2", "qty": 3, "price": None}]
ORDERS = pd.DataFrame(ROWS)
DAYS = pd.DataFrame({"day": pd.to_datetime(["2030-01-02", None])})
NOON = "2030-01-02T12:00:00"


def joined_row():
    db = sqlite3.connect(":memory:")
    db.row_factory = sqlite3.Row
    row = db.execute("SELECT 1 AS id, 2 AS id").fetchone()
    db.close()
    return row


CASES = {
    "concat": (pd.concat([ORDERS, ORDERS]), ROWS * 2),
    "concat side by side": (pd.concat([ORDERS.qty[:1]] * 2, axis=1), [{"qty": 2, "qty.1": 2}]),
    "an index that says something": (
        pd.DataFrame({"sold": [True]}, index=[2030]),
        [{"index": 2030, "sold": True}],
    ),
    "two levels": (
        ORDERS[:1].groupby(["sku", "price"]).agg({"qty": ["min", "max"]}),
        [{"sku": "M1", "price": 1.5, "qty.min": 2, "qty.max": 2}],
    ),
    "a column": (ORDERS.qty, [2, 3]),
    "sums": (ORDERS.groupby("sku").qty.sum(), {"M1": 2, "M2": 3}),
    "repeated labels": (
        pd.Series([1, 2], index=["a", "a"]),
        [{"index": "a", "value": 1}, {"index": "a", "value": 2}],
    ),
    "nullable": (pd.Series([1, None], dtype="Int64"), [1, None]),
    "times": (DAYS, [{"day": "2030-01-02T00:00:00"}, {"day": None}]),
    "records": (DAYS.to_dict("records"), [{"day": "2030-01-02T00:00:00"}, {"day": None}]),
    "in a record": (make_dataclass("Order", ["paid"])(pd.NaT), {"paid": None}),
    "scalars": (
        {"n": ORDERS.qty.sum(), "any": ORDERS.qty.any(), "gap": pd.NA, "text": "\ud83d"},
        {"n": 5, "any": True, "gap": None, "text": "\ufffd"},
    ),
    "a long array": (np.arange(2000).reshape(2, -1), [[*range(1000)], [*range(1000, 2000)]]),
    "single precision": (np.array([0.1, np.nan], dtype="float32"), [0.1, None]),
    "nanoseconds": (np.array([NOON, "NaT"], dtype="datetime64[ns]"), [NOON, None]),
    "named fields": (np.array([(1, "a")], dtype="i4,U1"), [{"f0": 1, "f1": "a"}]),
    "polars": (pl.DataFrame(ROWS * 50), ROWS * 50),
    "a polars column": (pl.Series(range(100)), [*range(100)]),
    "a join": (joined_row(), {"id": 1, "id.1": 2}),
    "a view": ({"a": 1}.values(), [1]),
}


@pytest.mark.parametrize("case", CASES)
async def test_a_table_arrives_whole_and_with_its_types(case):
    value, output = CASES[case]
    async with agent_of(call("query"), "done", tools=[tool(lambda: value, name="query")]) as agent:
        await agent.run("go", session="s")
        (result,) = await results_of(agent)
    assert json.dumps(result.output) == json.dumps(output)  # which tells 1 from 1.0 and True
