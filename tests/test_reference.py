"""The API reference gives each public function's arguments, result and errors."""

import ast
import asyncio
import inspect
import pkgutil
import re
import textwrap

import docstring_parser
import pytest

import turnlog
from tests.manual import ROOT, blocks_in

LISTED = re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
MODULES = list(filter(inspect.ismodule, map(pkgutil.resolve_name, LISTED)))
EXPORTS = {
    name: getattr(module, name) for module in MODULES for name in getattr(module, "__all__", ())
}
MADE_BY_TURNLOG = {"App.__init__", "StartedTurn.__init__", "Stream.__init__"}
NEED_AN_EXAMPLE = ["Agent", "Agent.run", "Agent.stream", "Agent.start", "Agent.run_sync"]
NEED_AN_EXAMPLE += ["tool", "create_app", "replay", "ScriptedModel", "MCPServer", "Permissions"]


def methods_of(cls):
    """The public methods that turnlog's source defines, each with the docstring that is shown."""
    for name in dir(cls):
        method = inspect.unwrap(getattr(cls, name, None))
        method = getattr(method, "__func__", method)
        if not (inspect.isfunction(method) and "turnlog" in method.__code__.co_filename):
            continue
        if name == "__init__":
            owner = next(base for base in cls.__mro__ if name in vars(base))
            docs = method.__doc__, cls.__doc__, owner.__doc__
            yield method, "\n\n".join(inspect.cleandoc(doc) for doc in dict.fromkeys(docs) if doc)
        elif not name.startswith(("_", "test_")):
            yield method, inspect.getdoc(getattr(cls, name))


def public_functions():
    found = {}
    for module in MODULES:
        for each in (getattr(module, name) for name in getattr(module, "__all__", ())):
            if inspect.isfunction(each):
                found[inspect.unwrap(each)] = inspect.getdoc(each)
            elif inspect.isclass(each):
                found = dict(methods_of(each)) | found
    return {f: doc or "" for f, doc in found.items() if f.__qualname__ not in MADE_BY_TURNLOG}


FUNCTIONS = public_functions()
EXAMPLES = {
    function.__qualname__.removesuffix(".__init__"): code
    for function, doc in FUNCTIONS.items()
    for code in blocks_in(doc)
}


def section(doc, *titles):
    """The names that are listed under any of these titles."""
    bodies = re.findall(rf"^(?:{'|'.join(titles)}):\n((?: +.*\n?)+)", doc, re.M)
    return {name for body in bodies for name in re.findall(r"^    \**(\w+):", body, re.M)}


def raised_by(function):
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    calls = [node.exc for node in ast.walk(tree) if isinstance(node, ast.Raise)]
    names = {getattr(call.func, "id", "") for call in calls if isinstance(call, ast.Call)}
    return {name for name in names if inspect.isclass(EXPORTS.get(name))}


def gaps_in(function, doc):
    if not docstring_parser.parse(doc, docstring_parser.DocstringStyle.GOOGLE).short_description:
        yield "has no summary"
    parameters = set(inspect.signature(function).parameters) - {"self", "cls"}
    for name in sorted(parameters - section(doc, "Args", "Attributes")):
        yield f"does not describe the argument {name}"
    if function.__name__ != "__init__":
        for name in sorted(section(doc, "Args") - parameters):
            yield f"describes {name}, which it does not take"
    result = str(function.__annotations__.get("return")).removeprefix("typing.")
    if result not in ("None", "NoReturn") and not re.search(r"^(Returns|Yields):$", doc, re.M):
        yield "does not describe its result"
    if function.__doc__ or function.__name__ == "__init__":  # an override may inherit its contract
        for name in sorted(raised_by(function) - section(doc, "Raises")):
            yield f"does not say that it raises {name}"


def test_each_public_function_has_its_arguments_result_and_errors():
    assert turnlog.Agent.run in FUNCTIONS and turnlog.Agent.history in FUNCTIONS
    gaps = [f"{f.__qualname__} {gap}" for f, doc in FUNCTIONS.items() for gap in gaps_in(f, doc)]
    assert not gaps, "\n".join(gaps)


def test_each_public_class_has_a_docstring():
    assert [
        name for name, each in EXPORTS.items() if inspect.isclass(each) and not each.__doc__
    ] == []


def test_the_main_functions_have_an_example():
    assert set(NEED_AN_EXAMPLE) - set(EXAMPLES) == set()


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, monkeypatch):
    monkeypatch.setenv("TURNLOG_STORE", "memory://")
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    if coroutine := eval(compile(EXAMPLES[name], name, "exec", flags), dict(EXPORTS)):
        asyncio.run(coroutine)
