// pi: an `Agent` for each turn. It stores nothing. Prints the CPU seconds of a warm turn.

const { modules, url, instructions, message, answer, shipped, turns } = JSON.parse(process.argv[2]);
const { Agent } = await import(`${modules}/@mariozechner/pi-agent-core/dist/index.js`);

const model = {
  id: "mock",
  name: "mock",
  api: "openai-completions",
  provider: "mock",
  baseUrl: url,
  reasoning: false,
  input: ["text"],
  cost: { input: 0, output: 0, cacheRead: 0, cacheWrite: 0 },
  contextWindow: 128_000,
  maxTokens: 4096,
};

const lookup = {
  name: "lookup",
  label: "lookup",
  description: "Look up an order.",
  parameters: {
    type: "object",
    properties: { order: { type: "string", description: "The order's number." } },
    required: ["order"],
  },
  execute: async (_id, { order }) => ({
    content: [{ type: "text", text: shipped.replace("{}", order) }],
  }),
};

async function turn() {
  const initialState = { systemPrompt: instructions, model, tools: [lookup] };
  const agent = new Agent({ initialState, getApiKey: () => "none" });
  let heard = "";
  agent.subscribe(({ assistantMessageEvent: event }) => {
    if (event?.type === "text_delta") heard += event.delta;
  });
  await agent.prompt(message);
  if (heard !== answer) throw new Error(`Got ${JSON.stringify(agent.state.messages.at(-1))}`);
}

for (let n = 0; n < turns; n++) await turn(); // so that the compiler has done its work
const began = process.cpuUsage();
for (let n = 0; n < turns; n++) await turn();
const { user, system } = process.cpuUsage(began);
console.log((user + system) / 1e6 / turns);
