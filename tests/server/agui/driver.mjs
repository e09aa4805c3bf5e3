// Runs the real AG-UI client, verifier and all, for the Python tests.
// A POST describes one run; the reply is a line for each event, then one with what the client holds.
import { createServer } from "node:http";
import { json } from "node:stream/consumers";
import { HttpAgent } from "@ag-ui/client";

let warnings = [];
console.warn = (...words) => warnings.push(words.join(" "));
console.error = () => {};

const server = createServer(async (request, response) => {
  const { config, interrupts, parameters, leaveAt } = await json(request);
  const agent = new HttpAgent(config);
  agent.pendingInterrupts = interrupts;
  const say = (line) => response.write(JSON.stringify(line) + "\n");
  let error = null;
  let left = false;
  try {
    await agent.runAgent(parameters, {
      onEvent({ event }) {
        if (left) return { stopPropagation: true };
        say({ event });
        if ((left = event.type === leaveAt)) agent.abortRun();
      },
    });
  } catch (thrown) {
    if (!left) error = String(thrown);
  }
  const { messages, state, pendingInterrupts } = agent;
  say({ messages, state, interrupts: pendingInterrupts, error, warnings });
  warnings = [];
  response.end();
});
server.listen(0, "127.0.0.1", () => console.log(server.address().port));
process.stdin.on("end", () => process.exit()).resume();
