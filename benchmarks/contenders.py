"""Who is measured, and at which versions."""

from typing import NamedTuple

OPENAI = "openai[aiohttp]==3.77.0"
UVLOOP = "uvloop==0.24.0"


class Contender(NamedTuple):
    """A runtime, driven by the module of its name in `benchmarks.runtimes`.

    A peer has `pins`, its own first. The others run in the environment of the benchmark itself,
    and one with a `commit` runs turnlog as it was then.
    """

    name: str
    title: str
    pins: tuple[str, ...] = ()
    commit: str | None = None

    @property
    def version(self) -> str:
        """A peer's pinned version."""
        return self.pins[0].partition("==")[2]


TURNLOG = Contender("turnlog", "turnlog")
FLOOR = Contender("floor", "Floor")
PEERS = (
    Contender(
        "agentscope",
        "AgentScope",
        ("agentscope[service,storage-sql]==2.0.11", "aiosqlite==0.22.1", OPENAI),
    ),
    Contender(
        "pydantic_ai",
        "Pydantic AI",
        # The harness holds its SQLite store, and requires exactly this version of the core.
        ("pydantic-ai-slim[openai]==2.81.0", "pydantic-ai-harness==0.81.0", OPENAI),
    ),
    Contender("openai_agents", "OpenAI Agents", ("openai-agents==0.30.0", OPENAI)),
    Contender(
        "langgraph",
        "LangGraph",
        (
            "langgraph==1.3.6",
            "langchain==1.7.1",
            "langchain-openai==1.8.11",
            "langgraph-checkpoint-sqlite==3.2.0",
            "deepagents==0.7.32",  # only for its middleware that closes cut-off calls
            OPENAI,
        ),
    ),
    Contender("agno", "Agno", ("agno[openai,sqlite]==3.1.10", OPENAI)),
)
CONTENDERS = (TURNLOG, FLOOR, *PEERS)

PREVIOUS = Contender("turnlog", "turnlog 0.1", commit="c7425e5")
PYDANTIC_AI = "pydantic-ai-slim[openai]==2.81.0"
DBOS = Contender("dbos", "Pydantic AI on DBOS", ("dbos==3.9.0", PYDANTIC_AI, OPENAI))
RESTATE = Contender(
    "restate",
    "Pydantic AI on Restate",
    ("restate-sdk==1.5.5", PYDANTIC_AI, "hypercorn==0.18.0", OPENAI),
)
UVICORN = "uvicorn==0.58.0"
SERVERS = (
    Contender("agent_os", "Agno's AgentOS", ("agno[openai,os]==3.1.10", UVICORN, OPENAI)),
    Contender(
        "pydantic_ui",
        "Pydantic AI's AG-UI app",
        ("pydantic-ai-slim[openai,ag-ui]==2.81.0", UVICORN, OPENAI),
    ),
)
# These come from npm.
PI = "@mariozechner/pi-agent-core@0.73.1"
RESTATE_SERVER = "@restatedev/restate-server@1.8.1"
