// Talks to the session API.

const TOKEN = `turnlog.token ${location.pathname}`;

export class HTTPError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status; // 0 if the server was not reached
  }
}

export const rememberToken = (token) => sessionStorage.setItem(TOKEN, token.trim());

export function randomId() {
  const bytes = crypto.getRandomValues(new Uint8Array(8));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** JSON.parse, without rounding the long integers that ids often are. */
export function parse(text) {
  if (!JSON.rawJSON || !/\d{16}/.test(text)) return JSON.parse(text);
  const isLong = (value) => Number.isInteger(value) && !Number.isSafeInteger(value);
  return JSON.parse(text, (_, value, { source }) => (isLong(value) ? JSON.rawJSON(source) : value));
}

async function send(method, path, { query = {}, body, key, signal } = {}) {
  const token = sessionStorage.getItem(TOKEN);
  const headers = { "content-type": "application/json" };
  if (token) headers.authorization = `Bearer ${token}`;
  if (key) headers["idempotency-key"] = key;
  const options = { method, headers, signal, body: body && JSON.stringify(body) };
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, options).catch(() => {
    throw new HTTPError(0, "The server cannot be reached.");
  });
  if (response.ok) return response;
  const failure = await response.json().catch(() => null);
  throw new HTTPError(response.status, failure?.error?.message ?? `HTTP ${response.status}`);
}

export async function request(method, path, options) {
  const text = await (await send(method, path, options)).text();
  return text ? parse(text) : null;
}

/** One session. Its name goes in the query, since a browser rewrites a path that holds "..". */
export class Session {
  constructor({ session, user }) {
    this.where = { session, user };
  }

  get link() {
    return `#${new URLSearchParams(this.where)}`;
  }

  get(path, query) {
    return request("GET", `sessions/-${path}`, { query: { ...this.where, ...query } });
  }

  post(path, body, key) {
    return request("POST", `sessions/-${path}`, { query: this.where, body, key });
  }

  delete() {
    return request("DELETE", "sessions/-", { query: this.where });
  }

  /** Events past the id `after`, until the connection ends. EventSource cannot send a token. */
  async *follow(after, signal) {
    const query = { ...this.where, after, deltas: true };
    const response = await send("GET", "sessions/-/stream", { query, signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    yield { type: "connected" };
    let rest = "";
    for (let chunk; !(chunk = await reader.read()).done;) {
      const lines = chunk.value.split("\n");
      lines[0] = rest + lines[0];
      rest = lines.pop();
      for (const line of lines) if (line.startsWith("data: ")) yield parse(line.slice(6));
    }
  }
}
