"""A request, checked against the types of the vendor's own SDK.

Pydantic would let unknown keys pass, and checks an `Iterable` only when it is read, so the
`TypedDict`s are walked here.
"""

import json
import re
from collections.abc import Iterable, Mapping
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import botocore.session
from anthropic.types.message_count_tokens_params import MessageCountTokensParams
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from botocore.validate import validate_parameters
from google.genai import types as google
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.input_token_count_params import InputTokenCountParams
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from typing_extensions import NotRequired, Required, get_type_hints, is_typeddict  # noqa: UP035

_GEMINI = {
    "contents": google.Content,
    "systemInstruction": google.Content,
    "tools": google.Tool,
    "toolConfig": google.ToolConfig,
    "generationConfig": google.GenerationConfig,
}


def validate(request):
    body = json.loads(request.raw)
    match request.protocol:
        case "chat":
            for message in body["messages"]:
                message.pop("reasoning_content", None)  # DeepSeek's, which OpenAI never sends
            _check(body, CompletionCreateParamsStreaming, "body")
        case "responses":
            _check(body, ResponseCreateParamsStreaming, "body")
        case "anthropic":
            body.pop("temperature", None)  # the SDK's types are for a later version
            if body.pop("anthropic_version", None):  # Vertex has the model in the path
                _need("model" not in body, "Vertex body", "body")
                body["model"] = request.model
            _check(body, MessageCreateParamsStreaming, "body")
        case "gemini":
            _check_gemini(body)
        case "bedrock":
            validate_parameters(body | {"modelId": request.model}, _bedrock("ConverseStream"))
            _check_strings(body, _bedrock("ConverseStream"))


def validate_count(protocol, request):
    body = json.loads(request.raw)
    match protocol:
        case "responses":
            _check(body, InputTokenCountParams, "body")
        case "anthropic":
            _check(body, MessageCountTokensParams, "body")
        case "gemini":
            [whole] = body.values()
            _need(whole.pop("model") == f"models/{request.model}", "model's name", "body")
            _check_gemini(body["generateContentRequest"])
        case "bedrock":
            validate_parameters(body | {"modelId": request.model}, _bedrock("CountTokens"))


def _check_gemini(body):
    for key, value in body.items():
        for item in value if isinstance(value, list) else [value]:
            _GEMINI[key].model_validate_json(json.dumps(item))


@cache
def _bedrock(operation):
    service = botocore.session.Session().get_service_model("bedrock-runtime")
    return service.operation_model(operation).input_shape


def _check_strings(value, shape):
    """botocore leaves enums, patterns and longest lengths to the server."""
    if shape.type_name == "structure" and not shape.is_document_type:
        for key, item in value.items():
            _check_strings(item, shape.members[key])
    elif shape.type_name == "list":
        for item in value:
            _check_strings(item, shape.member)
    elif shape.type_name == "string":
        fits = re.fullmatch(shape.metadata.get("pattern", "(?s).*"), value)
        fits = fits and len(value) <= shape.metadata.get("max", len(value))
        _need(fits and value in (shape.enum or [value]), shape.name, repr(value))


@cache
def _hints(kind):
    return get_type_hints(kind, include_extras=True)


def _check(value, kind, path):
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Required, NotRequired, Annotated):
        _check(value, args[0], path)
    elif origin in (Union, UnionType):
        problems = []
        for member in args:
            try:
                return _check(value, member, path)
            except TypeError as problem:
                problems.append(str(problem))
        raise TypeError(max(problems, key=lambda problem: problem.index(":")))
    elif is_typeddict(kind):
        hints = _hints(kind)
        required = {key for key, hint in hints.items() if get_origin(hint) is Required}
        _need(isinstance(value, dict) and required <= value.keys() <= hints.keys(), kind, path)
        for key, item in value.items():
            _check(item, hints[key], f"{path}.{key}")
    elif origin is Literal:
        _need(value in args, kind, path)
    elif origin is not None and issubclass(origin, Mapping):
        _need(isinstance(value, dict), kind, path)
    elif origin is not None and issubclass(origin, Iterable):
        _need(isinstance(value, list), kind, path)
        for index, item in enumerate(value):
            _check(item, args[0], f"{path}[{index}]")
    elif kind is not Any:
        _need(isinstance(value, int | float if kind is float else origin or kind), kind, path)
    return None


def _need(condition, kind, path):
    if not condition:
        raise TypeError(f"{path}: not a {kind}")
