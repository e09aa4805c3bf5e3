"""What stands in for a model in the demo: a few rules, applied to the request alone."""

import asyncio
import re
from collections.abc import Iterable
from typing import Any

from turnlog import Message, ToolCall, ToolResult, Usage
from turnlog.models import Deltas, Model, Reply, Request
from turnlog.testing.scripted import call

PIECE_SECONDS = 0.012

_ORDER = re.compile(r"(?<![a-z0-9])[a-z]\d{3,9}(?!\d)", re.IGNORECASE)
_CHINESE = re.compile("[\u4e00-\u9fff]")
_WISHES = {
    "thanks": "thank|bye|谢|再见",
    "refund": "refund|money back|退款|退钱",
    "pickup": r"pick.?up|collect|courier|return|取件|退货|上门",
    "status": "order|where|status|track|订单|哪|物流|查",
}
_WORDS = {
    "help": (
        "I am a scripted stand-in for a model, so I know just three things. Try “Where is order "
        "A1002?”, “Refund order A1001” (that waits for approval) or “Book a pickup” (that waits "
        "for a date). Set TURNLOG_MODEL to talk to a real model.",
        "我是按脚本回答的替身，不是真正的模型，只会三件事。试试“订单 A1002 到哪了？”、"
        "“给订单 A1001 退款”（会等待审批）或“预约上门取件”（会等待日期）。"
        "设置 TURNLOG_MODEL 即可换成真正的模型。",
    ),
    "thanks": ("You are welcome!", "不客气！"),
    "which": (
        "Which order is it? My script knows A1001 and A1002.",
        "请问是哪个订单？我的脚本里有 A1001 和 A1002。",
    ),
    "missing": (
        "I could not find that order. My script knows A1001 and A1002.",
        "没有找到这个订单。我的脚本里有 A1001 和 A1002。",
    ),
    "delivered": ("Order {order} (${price}) was delivered.", "订单 {order}（${price}）已送达。"),
    "shipped": ("Order {order} (${price}) is on its way.", "订单 {order}（${price}）正在配送。"),
    "refunded": ("Order {order} has already been refunded.", "订单 {order} 已经退过款了。"),
    "paid": (
        "I have refunded ${price} for order {order}. Sorry for the trouble!",
        "订单 {order} 已退款 ${price}。给您添麻烦了！",
    ),
    "unpaid": ("The refund was not made: {why}", "退款没有完成：{why}"),
    "unsure": (
        "I cannot tell whether the refund went through. Please ask me about the order.",
        "无法确定退款是否成功，请再查询一下这个订单。",
    ),
    "when": ("On which day should the courier come?", "快递员哪天上门方便？"),
    "booked": ("Noted. The day of the pickup: {day}", "好的，取件日期：{day}"),
    "unbooked": ("No pickup is booked: {why}", "没有预约取件：{why}"),
}


class SupportScript(Model):
    """Answers in English or Chinese, at a model's pace. It keeps nothing between requests."""

    id = "scripted:support"

    async def generate(self, request: Request, deltas: Deltas) -> Reply:
        chosen = _next_call(request.messages)
        id = deltas.call(chosen.name)
        for start in range(0, len(chosen.arguments), 3):
            await asyncio.sleep(PIECE_SECONDS)
            deltas.args(id, chosen.arguments[start : start + 3])
        return Reply((chosen.replace(id=id),), Usage(requests=1), model=self.id)


def _next_call(messages: list[Message]) -> ToolCall:
    said = [message.text for message in reversed(messages) if message.role == "user"] or [""]
    chinese = bool(_CHINESE.search(next((t for t in said if _ORDER.sub("", t).strip()), "")))

    def say(line: str, **facts: Any) -> ToolCall:
        price = f"{facts.get('cents', 0) / 100:.2f}"
        return call("respond", content=_WORDS[line][chinese].format(price=price, **facts))

    wish = _wish(said)
    match messages[-1].results if messages else []:
        case [ToolResult(name="look_up_order", status="ok", output=dict(found))]:
            if wish == "refund" and not found["refunded"]:
                return call("refund", order=found["order"], cents=found["cents"])
            return say("refunded" if found["refunded"] else found["status"], **found)
        case [ToolResult(name="look_up_order")]:
            return say("missing")
        case [ToolResult(name="refund", status="ok", output=dict(paid))]:
            return say("paid", **paid)
        case [ToolResult(name="refund", status="unknown")]:
            return say("unsure")
        case [ToolResult(name="pick_date", status="ok", output=day)]:
            return say("booked", day=day)
        case [ToolResult(name="refund" | "pick_date") as failed]:
            why = failed.output or failed.reason or failed.status
            return say("unpaid" if failed.name == "refund" else "unbooked", why=why)
    if wish == "pickup":
        return call("pick_date", question=_WORDS["when"][chinese])
    if wish in ("refund", "status"):
        order = _latest_order(said)
        return call("look_up_order", order=order) if order else say("which")
    return say(wish)


def _wish(said: list[str]) -> str:
    """What the customer wants. A bare order number answers "which order?"."""
    text, has_order = said[0], _ORDER.search(said[0])
    wishes = [wish for wish, words in _WISHES.items() if re.search(words, text, re.IGNORECASE)]
    if has_order and not wishes and len(said) > 1 and not _ORDER.search(said[1]):
        return "refund" if _wish(said[1:2]) == "refund" else "status"
    requests = [wish for wish in wishes if wish != "thanks"]
    return (requests or (["status"] if has_order else wishes) or ["help"])[0]


def _latest_order(said: Iterable[str]) -> str | None:
    return next((match[0].upper() for text in said if (match := _ORDER.search(text))), None)
