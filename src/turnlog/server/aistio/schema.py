"""As much of the control plane's protobuf schema as we use, built when this is imported."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

CONNECT = "/agentscope.protocol.v1.AgentDataPlaneService/Connect"

# A field is its number and its type. A type in brackets is repeated.
_MESSAGES: dict[str, dict[str, tuple[int, str]]] = {
    "Upstream": {
        "meta": (1, "Meta"),
        "connect": (10, "Connect"),
        "heartbeat": (14, "Heartbeat"),
        "event_report": (15, "Report"),
    },
    "Meta": {
        "agent": (1, "string"),
        "instance": (2, "string"),
        "namespace": (3, "string"),
        "timestamp": (4, "int64"),
        "tenant": (5, "string"),
    },
    "Connect": {
        "runtime": (1, "string"),
        "version": (2, "string"),
        "capabilities": (3, "[string]"),
    },
    "Heartbeat": {"timestamp": (1, "int64")},
    "Report": {"events": (1, "[Event]"), "id": (2, "string")},
    "Event": {
        "session_id": (1, "string"),
        "seq": (2, "int32"),
        "event_type": (3, "string"),
        "occurred_at": (4, "int64"),
        "role": (5, "string"),
        "content": (6, "string"),
        "tool_name": (7, "string"),
        "tool_input": (8, "bytes"),
        "tool_output": (9, "string"),
        "tokens_in": (10, "int32"),
        "tokens_out": (11, "int32"),
        "duration_ms": (12, "int32"),
        "framework_meta": (13, "bytes"),
    },
    "Downstream": {
        "connect_ack": (10, "ConnectAck"),
        "command": (12, "Command"),
        "event_ack": (16, "ReportAck"),
    },
    "ConnectAck": {"accepted": (1, "bool"), "reason": (2, "string")},
    "Command": {"session_id": (1, "string"), "name": (2, "string")},
    "ReportAck": {"id": (1, "string"), "committed": (2, "[Cursor]"), "error": (3, "string")},
    "Cursor": {"session_id": (1, "string"), "seq": (2, "int32")},
}


def _pool() -> Any:
    file: Any = descriptor_pb2.FileDescriptorProto(name="aistio", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, kind) in fields.items():
            label, kind = "REPEATED" if kind[0] == "[" else "OPTIONAL", kind.strip("[]")
            type = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=field_name, number=number, label=f"LABEL_{label}", **type)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _pool()
Upstream: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Upstream"))
Downstream: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Downstream"))
