// Keeps real clients alive for the Python tests. A POST opens one, or runs a line of script on one.
import { createServer } from "node:http";
import { json } from "node:stream/consumers";

console.error = console.warn = () => {};
const AsyncFunction = (async () => {}).constructor;

/** A chat of the AI SDK with the default transport, which copies messages as `useChat` does. */
async function aiSdk({ module, api, id, headers, body, outputs = {} }, changed) {
  const ai = await import(module);
  const state = {
    status: "ready",
    messages: [],
    snapshot: (thing) => structuredClone(thing),
    pushMessage: (message) => state.replaceMessage(state.messages.length, message),
    popMessage: () => state.messages.pop(),
    replaceMessage(index, message) {
      state.messages = state.messages.toSpliced(index, 1, structuredClone(message));
      changed();
    },
  };
  const [called, requests] = [[], []];
  const chat = new (class extends ai.AbstractChat {})({
    id,
    state,
    transport: new ai.DefaultChatTransport({
      api,
      headers,
      body,
      fetch: (url, init) => (init.body && requests.push(JSON.parse(init.body)), fetch(url, init)),
    }),
    onToolCall({ toolCall: { toolName, toolCallId } }) {
      called.push(toolName);
      if (toolName in outputs) chat.addToolOutput({ toolCallId, output: outputs[toolName] });
    },
    sendAutomaticallyWhen: (chat) =>
      ai.lastAssistantMessageIsCompleteWithToolCalls(chat) ||
      ai.lastAssistantMessageIsCompleteWithApprovalResponses(chat),
    onFinish: () => setImmediate(changed),
  });
  const { makeRequest } = chat;
  chat.openRequests = 0; // with several at once, `status` tells of only the last to change
  chat.makeRequest = (options) => {
    chat.openRequests++;
    return makeRequest.call(chat, options).finally(() => (chat.openRequests--, changed()));
  };
  const look = () => {
    const { messages, status, error } = chat;
    return { messages, status, error: error?.message ?? null, called, requests };
  };
  return { ai, chat, look };
}

async function copilotKit({ threadId, outputs = {}, ...config }, changed) {
  const { CopilotKitCore } = await import("@copilotkit/core");
  globalThis.window ??= {}; // without one it takes itself for a server, and does not connect
  const called = [];
  const tools = Object.entries(outputs).map(([name, output]) => ({
    name,
    handler: async () => (called.push(name), changed(), await core.working, output),
  }));
  const core = new CopilotKitCore({ ...config, tools });
  const errors = [];
  core.subscribe({ onError: ({ error }) => errors.push(error.message) });
  await new Promise((resolve) =>
    core.subscribe({
      onRuntimeConnectionStatusChanged: ({ status }) => status !== "connecting" && resolve(),
    }),
  );
  const agent = core.getAgent("default");
  agent.threadId = threadId;
  agent.subscribe({ onMessagesChanged: () => void changed() });
  const say = (content) => {
    agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
    return core.runAgent({ agent });
  };
  return { core, agent, say, called, look: () => ({ messages: agent.messages, errors, called }) };
}

const clients = [];

async function open({ kind, ...options }) {
  const changes = new EventTarget();
  const changed = () => changes.dispatchEvent(new Event("change"));
  const client = await { aiSdk, copilotKit }[kind](options, changed);
  client.until = async (test) => {
    while (!test()) await new Promise((go) => changes.addEventListener("change", go, { once: true }));
  };
  client.shown = (text) => client.until(() => JSON.stringify(client.look().messages).includes(text));
  return clients.push(client) - 1;
}

async function run({ client, script, value }) {
  const scope = { ...clients[client], value };
  await new AsyncFunction(...Object.keys(scope), script)(...Object.values(scope));
  return scope.look();
}

const server = createServer(async (request, response) => {
  const order = await json(request);
  try {
    response.end(JSON.stringify(await (order.kind ? open(order) : run(order))));
  } catch (error) {
    response.writeHead(500).end(error.stack);
  }
});
server.listen(0, "127.0.0.1", () => console.log(server.address().port));
process.stdin.on("end", () => process.exit()).resume();
