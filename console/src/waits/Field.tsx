// The controls for one value of a schema, so that nobody types JSON.

import { useLayoutEffect, useState } from "preact/hooks";
import { isList, isRecord, parse, randomId } from "../api/json";
import { TextBox } from "../ui/Form";
import { IconButton } from "../ui/Icon";
import { literal } from "../words/format";
import { t } from "../words/translate";
import { type Schema, type Shape, shapeOf } from "./schema";

interface Props {
  label: string;
  schema: Schema;
  root?: Schema;
  value: unknown;
  required?: boolean;
  onChange: (value: unknown) => void;
}

type Shaped = Props & { shape: Shape; root: Schema };

// A value that must be given, and that may have nothing in it, begins as this.
const EMPTY: Partial<Record<string, unknown>> = { object: {}, array: [] };

export function Field({ root, ...props }: Props) {
  // The shape stays as it began, even while the value is empty.
  const [shape] = useState(() => shapeOf(props.schema, root ?? props.schema, props.value));
  const required = props.required && !shape.isNullable;
  const onChange = (value: unknown) => props.onChange(value ?? (shape.isNullable ? null : value));
  useLayoutEffect(() => {
    const empty = EMPTY[shape.type];
    if (props.value === undefined && props.required && (empty || shape.isNullable)) {
      onChange(required ? empty : null);
    }
  });
  const shaped = { ...props, shape, root: root ?? props.schema, required, onChange };
  if (shape.type === "object") return <Members {...shaped} />;
  if (shape.type === "array") return <List {...shaped} />;
  return (
    <label class="field">
      <span>{props.label}</span>
      <Input {...shaped} />
      {shape.description && <small>{shape.description}</small>}
    </label>
  );
}

function Input(props: Shaped) {
  const { label, shape, value, required, onChange } = props;
  const options = shape.enum ?? (shape.type === "boolean" ? [true, false] : null);
  if (options) return <Choice {...props} options={options} />;
  const text = value == null ? "" : typeof value === "string" ? value : literal(value);
  const common = { "aria-label": label, required, defaultValue: text };
  if (shape.type === "integer" || shape.type === "number") {
    return (
      <input
        type="number"
        step={shape.type === "integer" ? 1 : "any"}
        min={shape.minimum}
        max={shape.maximum}
        {...common}
        onInput={(event) => onChange(numberOf(event.currentTarget.value))}
      />
    );
  }
  if (shape.format === "date") {
    return (
      <input
        type="date"
        {...common}
        onInput={(event) => onChange(event.currentTarget.value || undefined)}
      />
    );
  }
  return (
    <TextBox
      label={label}
      placeholder=""
      value={text}
      required={required && value === undefined}
      onChange={onChange}
    />
  );
}

function numberOf(text: string): unknown {
  if (!text) return undefined;
  return /^-?[1-9]\d*$/.test(text) ? parse(text) : Number(text);
}

function Choice({ label, options, value, required, onChange }: Shaped & { options: unknown[] }) {
  const name = (option: unknown) =>
    typeof option === "boolean" ? (option ? t("Yes") : t("No")) : literal(option, 0);
  return (
    <select
      aria-label={label}
      required={required}
      onChange={(event) => onChange(options[event.currentTarget.selectedIndex - 1])}
    >
      <option value="" />
      {options.map((option) => (
        <option key={name(option)} selected={option === value}>
          {name(option)}
        </option>
      ))}
    </select>
  );
}

/** An object that may be left out has no fields until it is added, as it may hold itself. */
function Members({ label, shape, root, value, required, onChange }: Shaped) {
  const members = isRecord(value) ? value : {};
  const names = new Set([...Object.keys(shape.properties ?? {}), ...Object.keys(members)]);
  if (!required && !isRecord(value)) {
    return (
      <button type="button" onClick={() => onChange({})}>
        {t("Add {0}", label)}
      </button>
    );
  }
  return (
    <fieldset class="fields">
      {label && <legend>{label}</legend>}
      {[...names].map((name) => (
        <Field
          key={name}
          label={name}
          schema={shape.properties?.[name] ?? {}}
          root={root}
          value={members[name]}
          required={shape.required?.includes(name)}
          onChange={(member) => onChange({ ...members, [name]: member })}
        />
      ))}
    </fieldset>
  );
}

function List({ label, shape, root, value, onChange }: Shaped) {
  const members = isList(value) ? value : [];
  const [keys, setKeys] = useState(() => members.map(randomId));
  function add() {
    setKeys([...keys, randomId()]);
    onChange([...members, undefined]);
  }
  function drop(place: number) {
    setKeys(keys.toSpliced(place, 1));
    onChange(members.toSpliced(place, 1));
  }
  return (
    <fieldset class="fields">
      <legend>{label}</legend>
      {keys.map((key, place) => (
        <div key={key} class="member">
          <Field
            label={`${label} ${place + 1}`}
            schema={shape.items ?? {}}
            root={root}
            value={members[place]}
            required
            onChange={(member) => onChange(members.with(place, member))}
          />
          <IconButton name="minus" label={t("Remove")} onClick={() => drop(place)} />
        </div>
      ))}
      <button type="button" onClick={add}>
        {t("Add {0}", label)}
      </button>
    </fieldset>
  );
}
