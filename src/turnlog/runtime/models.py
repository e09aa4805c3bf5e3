"""From what an agent or a caller gives as `model=` to the `Model` of one run."""

from collections.abc import Awaitable, Callable
from typing import Any

from turnlog.errors import InvalidInput, TurnlogError
from turnlog.models import resolve
from turnlog.models.protocol import Deltas, Model, Reply, Request
from turnlog.tools.context import Context
from turnlog.tools.tool import resolved

ChooseModel = Callable[[Context[Any]], str | Model | Awaitable[str | Model]]


class ChosenModel(Model):
    """Stands for whatever model a function of the context chooses for each run."""

    def __init__(self, choose: ChooseModel) -> None:
        self.choose = choose
        self.id = f"chosen:{getattr(choose, '__name__', type(choose).__name__)}"

    async def generate(self, request: Request, deltas: Deltas) -> Reply:
        raise TurnlogError("This agent chooses its model for each run. Use `request.model`.")


def model_of(given: str | Model | ChooseModel) -> Model:
    """What `Agent(model=)` stands for."""
    return (
        ChosenModel(given) if callable(given) and not isinstance(given, Model) else resolve(given)
    )


class Models:
    """The models that one agent has been given by name. Each keeps its connections."""

    def __init__(self) -> None:
        self._named: dict[str, Model] = {}

    def get(self, model: str | Model) -> Model:
        """The model of this name, or the model itself."""
        if isinstance(model, str):
            return self._named.get(model) or self._named.setdefault(model, resolve(model))
        return resolve(model)

    async def chosen(self, model: ChosenModel, ctx: Context[Any]) -> Model:
        """The model for this run. There is no default to fall back on."""
        choice = await resolved(model.choose(ctx))
        if not isinstance(choice, str | Model):
            raise InvalidInput(f"The model function returned {choice!r:.80}, not a model or name.")
        return self.get(choice)

    async def aclose(self) -> None:
        """Close their connections."""
        for model in list(self._named.values()):
            await model.aclose()
