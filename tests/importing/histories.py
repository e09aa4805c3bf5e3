"""One conversation in each format: a finished turn with a picture, then a call with no result."""

PNG = "aGk="
WHEN = '{"prompt": "When?"}'


def message(role, *content, **fields):
    stamp = "2026-03-02 09:15:00.120"
    return {"id": "m", "role": role, "content": list(content), "timestamp": stamp} | fields


def user(text):
    return message("USER", {"type": "text", "text": text})


def use(id, name="pick_date", **fields):
    block = {"type": "tool_use", "id": id, "name": name, "input": {"prompt": "When?"}}
    return block | {"content": None, "metadata": {}, "state": "allowed"} | fields


def result(id, *texts, **fields):
    output = [{"type": "text", "text": text} for text in texts]
    return {"type": "tool_result", "id": id, "output": output, "state": "success"} | fields


def placeholder(id):
    marker = {"agentscope_suspended": True}
    return result(id, "[Awaiting external execution]", state="running", metadata=marker)


def state(*context):
    return {"session_id": "s7", "user_id": "mei", "summary": "", "context": list(context)}


def java():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
    return state(
        message("USER", {"type": "text", "text": "Where is it?"}, image),
        message(
            "ASSISTANT", {"type": "thinking", "thinking": "Hm."}, use("c0", "lookup", input={})
        ),
        message("TOOL", result("c0", "已发货")),
        message(
            "ASSISTANT",
            {"type": "text", "text": "Shipped."},
            {"type": "text", "text": None},
            usage={"inputTokens": 10.0, "outputTokens": 5, "time": 0.5},
        ),
        user("Book"),
        message("ASSISTANT", use("c1"), placeholder("c1")),
    )


def chat():
    def calling(id, name, arguments):
        function = {"name": name, "arguments": arguments}
        calls = [{"id": id, "type": "function", "function": function}]
        return {"role": "assistant", "content": None, "tool_calls": calls}

    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}
    return [
        {"role": "user", "content": [{"type": "text", "text": "Where is it?"}, image]},
        calling("c0", "lookup", "{}") | {"reasoning_content": "Hm."},
        {"role": "tool", "tool_call_id": "c0", "content": "已发货"},
        {"role": "assistant", "content": "Shipped."},
        {"role": "user", "content": "Book"},
        calling("c1", "pick_date", WHEN),
    ]


def responses():
    image = {"type": "input_image", "detail": "auto", "image_url": f"data:image/png;base64,{PNG}"}
    thought = [{"type": "summary_text", "text": "Hm."}]
    said = [{"type": "output_text", "text": "Shipped.", "annotations": []}]
    return [
        {"role": "user", "content": [{"type": "input_text", "text": "Where is it?"}, image]},
        {
            "type": "reasoning",
            "id": "rs_1",
            "summary": thought,
            "encrypted_content": "sig012345678",
        },
        {
            "type": "function_call",
            "id": "fc_1",
            "call_id": "c0",
            "name": "lookup",
            "arguments": "{}",
        },
        {"type": "function_call_output", "call_id": "c0", "output": "已发货"},
        {"type": "message", "id": "m", "status": "completed", "role": "assistant", "content": said},
        {"role": "user", "content": "Book"},
        {"type": "function_call", "call_id": "c1", "name": "pick_date", "arguments": WHEN},
    ]


def anthropic():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "sig012345678"}
    lookup = {"type": "tool_use", "id": "c0", "name": "lookup", "input": {}}
    found = {"type": "tool_result", "tool_use_id": "c0", "content": "已发货"}
    pick = {"type": "tool_use", "id": "c1", "name": "pick_date", "input": {"prompt": "When?"}}
    return [
        {"role": "user", "content": [{"type": "text", "text": "Where is it?"}, image]},
        {"role": "assistant", "content": [thought, lookup]},
        {"role": "user", "content": [found]},
        {"role": "assistant", "content": "Shipped."},
        {"role": "user", "content": "Book"},
        {"role": "assistant", "content": [pick]},
    ]


FORMATS = [java, chat, responses, anthropic]
