// JSON, without rounding the long integers that ids often are.

interface ExactJSON {
  parse(
    text: string,
    revive: (key: string, value: unknown, at: { source: string }) => unknown,
  ): unknown;
  rawJSON?: (text: string) => unknown;
  isRawJSON?: (value: unknown) => boolean;
}

const exact = JSON as unknown as ExactJSON;

export function parse(text: string): unknown {
  const { rawJSON } = exact;
  if (!rawJSON || !/\d{16}/.test(text)) return JSON.parse(text);
  return exact.parse(text, (_, value, { source }) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) ? rawJSON(source) : value,
  );
}

export const isNumber = (value: unknown) =>
  typeof value === "number" || Boolean(exact.isRawJSON?.(value));

export const isList = (value: unknown): value is unknown[] => Array.isArray(value);

export const isRecord = (value: unknown): value is Record<string, unknown> =>
  typeof value === "object" && value !== null && !isList(value) && !isNumber(value);

export function randomId(): string {
  const bytes = crypto.getRandomValues(new Uint8Array(8));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}
