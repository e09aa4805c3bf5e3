// The console's own words, in English or Chinese, and how it writes times and values.

const CHINESE = {
  "New chat": "新对话", Inbox: "待处理", Sessions: "会话", "No sessions yet.": "还没有会话。",
  "Show more": "显示更多", "Light or dark": "切换深浅色", Menu: "菜单", Operator: "操作员",
  "Skip to the message box": "跳到输入框", Conversation: "对话", Timeline: "时间线",
  "Take over": "接管", "Hand back": "交还", Fork: "复制会话", Delete: "删除", Cancel: "取消",
  "Delete this session for good?": "永久删除这个会话？", Message: "消息", Send: "发送", Stop: "停止",
  "Message {}": "发消息给 {}", "Reply in the agent’s place": "代替智能体回复",
  "Take over to reply": "接管后即可回复", "{} has taken this conversation over.": "{} 已接管此对话。",
  "Enter sends. Shift+Enter adds a line.": "Enter 发送，Shift+Enter 换行。",
  "Talk to {}": "和 {} 对话", "Reconnecting…": "正在重新连接…", "Try again": "重试",
  "Every message, call and approval is kept in the session’s log.": "每条消息、调用和审批都会记入会话日志。",
  "The server cannot be reached.": "无法连接服务器。", "Access token": "访问令牌", "Sign in": "登录",
  "Needs approval": "需要审批", "Needs a result": "需要结果", Approve: "批准", Edit: "修改",
  Deny: "拒绝", Provide: "提交", Arguments: "参数", Result: "结果", Reason: "原因", Reasoning: "思考过程",
  "Reason (optional)": "原因（可选）", "Approve with edits": "修改并批准",
  Error: "错误", "That is not JSON: {}": "这不是 JSON：{}", "Expires {}": "{} 过期",
  "Waiting for an operator.": "正在等待操作员处理。", "Nothing is waiting.": "没有待处理的事项。",
  "Approvals and external calls appear here.": "审批和外部调用会显示在这里。",
  "Turn {}": "第 {} 轮", Model: "模型", "{} tokens": "{} token", "{} in": "输入 {}", "{} out": "输出 {}",
  "Each turn’s calls, times and tokens appear here.": "每一轮的调用、耗时和 token 会显示在这里。",
  "approved by {}": "由 {} 批准", "denied by {}": "由 {} 拒绝", "provided by {}": "由 {} 提交",
  "Sub-agent": "子智能体", "Older messages were summarised": "较早的消息已压缩为摘要", System: "系统",
  "The details are hidden.": "详情已隐藏。", Working: "处理中", Image: "图片",
  "Role: {}": "角色：{}", "Waiting for: {}": "正在等待：{}", Interrupted: "已中断",
  "what it had done stands": "已执行的部分仍然有效",
  running: "运行中", waiting: "等待中", ok: "成功", error: "出错", denied: "已拒绝", skipped: "已跳过",
  cancelled: "已取消", expired: "已过期", unknown: "结果未知", completed: "已完成", suspended: "等待中",
  "terminal tool": "终结工具", stopped: "已停止", "max steps": "步数上限", limit: "达到上限",
  failed: "失败", approved: "已批准", provided: "已提交", now: "刚刚",
};

export const language = navigator.language.startsWith("zh") ? "zh-CN" : "en";

export function t(english, value = "") {
  const words = (language === "zh-CN" && CHINESE[english]) || english;
  return words.replace("{}", () => value);
}

export const statusWord = (status) => t(status.replace("_", " "));
export const count = (number) => number.toLocaleString(language);

export function duration(seconds) {
  if (seconds < 0.001) return "<1 ms";
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  return seconds < 3600 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

const clocks = new Intl.DateTimeFormat(language, { dateStyle: "medium", timeStyle: "short" });
const spans = new Intl.RelativeTimeFormat(language, { style: "narrow" });

export const clock = (at) => clocks.format(at * 1000);

export function ago(at) {
  const seconds = Date.now() / 1000 - at;
  const units = Object.entries({ day: 86400, hour: 3600, minute: 60 });
  const [unit, size] = units.find(([, size]) => seconds >= size) ?? [];
  return unit ? spans.format(-Math.floor(seconds / size), unit) : t("now");
}

/** A value to read before approving it. Characters that would hide or reorder text are spelt out. */
export function literal(value, indent = 2) {
  const text = typeof value === "string" ? value : JSON.stringify(value, null, indent);
  const spelt = (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text.replace(/[\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]/g, spelt);
}
