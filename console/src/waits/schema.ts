// Reads as much of a JSON Schema as a form needs.

import { isList, isNumber, isRecord } from "../api/json";

export interface Schema {
  type?: string | string[];
  description?: string;
  format?: string;
  default?: unknown;
  enum?: unknown[];
  const?: unknown;
  minimum?: number;
  maximum?: number;
  properties?: Record<string, Schema>;
  required?: string[];
  items?: Schema;
  anyOf?: Schema[];
  oneOf?: Schema[];
  $ref?: string;
  $defs?: Record<string, Schema>;
}

export interface Shape extends Schema {
  type: string;
  isNullable: boolean;
}

function typeOf(value: unknown): string {
  if (isNumber(value)) return "number";
  if (isList(value)) return "array";
  if (isRecord(value)) return "object";
  return typeof value === "boolean" ? "boolean" : "string";
}

function choicesOf(schema: Schema, root: Schema): Schema[] {
  const name = schema.$ref?.split("/").pop();
  const whole = { ...(name ? root.$defs?.[name] : {}), ...schema };
  const branches = whole.anyOf ?? whole.oneOf;
  if (branches) return branches.flatMap((branch) => choicesOf(branch, root));
  return [whole.type].flat().map((type) => ({ ...whole, type }));
}

/** The one shape to edit a value in: of a union, the value's own. With no type, the value tells. */
export function shapeOf(schema: Schema, root: Schema, value: unknown): Shape {
  const choices = choicesOf(schema, root);
  const real = choices.filter(({ type }) => type !== "null");
  const fits = ({ type }: Schema) => (type === "integer" ? "number" : type) === typeOf(value);
  const chosen = (value == null ? undefined : real.find(fits)) ?? real[0] ?? {};
  return {
    ...chosen,
    description: schema.description ?? chosen.description,
    enum: real.every((each) => "const" in each) ? real.map((each) => each.const) : chosen.enum,
    type: typeof chosen.type === "string" ? chosen.type : typeOf(value),
    isNullable: real.length < choices.length,
  };
}
