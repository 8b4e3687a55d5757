/** The control that suits one setting. */

import { type ReactNode, useId, useState } from "react";
import { Menu } from "../components/Menu";
import { TypedInput } from "../components/TypedInput";
import { useFields, useTrait, useUnanswered } from "../kernel/hooks";
import type { Json, ObjectSetting, PaletteEntry, SettingField, Settings } from "../kernel/messages";
import { formatSetting, objectIn, parseSetting } from "../text";

interface ControlProps {
  field: SettingField;
  value: Json;
  /** `part` is set where one setting of an object was changed. */
  onCommit: (value: Json, part?: Settings) => Promise<unknown> | undefined;
  onTyping?: (value: Json | undefined) => void;
  /** The name of the setting that this is a part of. */
  within?: string;
}

/** Stands for the value of a setting in which the selected layers differ. */
export const MIXED = "(mixed)";

/** For a setting that the kernel has not described. */
export function fieldFor(name: string, value: Json): SettingField {
  const control = typeof value === "boolean" ? "boolean" : "value";
  const common = value !== null && (typeof value !== "object" || Array.isArray(value));
  return { name, help: "", control, start: value, required: false, nullable: true, common };
}

export function SettingControl({ field, value: actual, onCommit: send, onTyping, within }: ControlProps) {
  // A change to one part of an object is made on top of those that the kernel has yet to answer.
  const [value, onCommit] = useUnanswered(actual, send);
  const id = useId();
  const { name, help, control, nullable } = field;
  const shared = {
    id,
    "aria-label": within ? `${within} ${name}` : name,
    "aria-describedby": help ? `${id}-help` : undefined,
  };
  const typed = (texts: string[], read: (texts: string[]) => Json, numeric = false) => (
    <TypedInput
      {...shared}
      {...(numeric ? { type: "number", step: control === "number" ? "any" : 1 } : {})}
      placeholder={value === MIXED ? MIXED : nullable ? "None" : undefined}
      texts={texts}
      onCommit={(next) => onCommit(read(next))}
      onTyping={(next) => onTyping?.(next ? read(next) : undefined)}
    />
  );
  const one = ([text = ""]: string[]) => parseSetting(text);

  let input: ReactNode = typed([value === null ? "" : formatSetting(value)], one);
  if (control === "object") return <ObjectControl {...{ field, value, onCommit, within }} />;
  if (value === MIXED && control !== "choice" && control !== "boolean") {
    input = typed([""], one);
  } else if (control === "boolean" && (typeof value === "boolean" || value === null)) {
    input = (
      <input
        {...shared}
        type="checkbox"
        checked={value === true}
        onChange={(event) => onCommit(event.target.checked)}
      />
    );
  } else if ((control === "integer" || control === "number") && (typeof value === "number" || value === null)) {
    input = typed([String(value ?? "")], one, true);
  } else if (
    control === "tuple" &&
    Array.isArray(value) &&
    value.length === field.length &&
    value.every(Number.isInteger)
  ) {
    input = typed(value.map(String), (texts) => texts.map(parseSetting), true);
  } else if (control === "tuple" && !field.length) {
    // A shape of one axis is easily typed as a bare number.
    input = typed([value === null ? "" : formatSetting(value)], (texts) =>
      typeof one(texts) === "number" && Array.isArray(value) ? [one(texts)] : one(texts),
    );
  } else if (control === "text" && (typeof value === "string" || value === null)) {
    input = typed([value ?? ""], ([text = ""]) => (text === "" && nullable ? null : text));
  } else if (control === "choice" || value === MIXED) {
    const choices = new Map(
      [...(field.choices ?? [true, false]), ...(nullable ? [null] : [])].map((each) => [formatSetting(each), each]),
    );
    input = (
      <Menu
        {...shared}
        options={[...new Set([...choices.keys(), formatSetting(value)])]}
        value={formatSetting(value)}
        onChoose={(choice) => onCommit(choices.get(choice) ?? null)}
      />
    );
  }
  return (
    <Row id={id} field={field}>
      {input}
    </Row>
  );
}

function Row({ id, field: { name, help }, children }: { id: string; field: SettingField; children: ReactNode }) {
  return (
    <div className="regraft-setting">
      <label htmlFor={id} title={name}>
        {name}
      </label>
      {children}
      <small id={`${id}-help`} title={help}>
        {help}
      </small>
    </div>
  );
}

/** An initializer, a regularizer, a constraint or a wrapped layer: its class, and below it that class's settings. */
function ObjectControl({ field, value, onCommit, within }: ControlProps) {
  const [id, catalog, family = "initializers"] = [useId(), useTrait("_catalog"), field.family];
  const [object, shown] = [objectIn(value), formatSetting(value)];
  const names = family === "layers" ? wrappable(catalog.layers, shown) : catalog[family];
  const present = object?.settings ?? {};
  const parts = useFields(family, names.includes(shown) ? shown : null) ?? [];
  const label = within ? `${within} ${field.name}` : field.name;
  const chosen = (label: string, settings: Settings): ObjectSetting => ({
    label,
    settings,
    is_code: false,
    made_from: family,
  });
  // Of a wrapped layer's settings, the kernel keeps the main ones that the new type has too, such as its units.
  const choose = (type: string) => onCommit(type === "None" ? null : chosen(type, family === "layers" ? present : {}));
  const offered = ({ common, control, name }: SettingField) =>
    family === "layers" ? common : control !== "value" || (present[name] ?? null) !== null;
  return (
    <>
      <Row id={id} field={field}>
        <Menu
          id={id}
          aria-label={label}
          aria-describedby={`${id}-help`}
          options={[...new Set([...(field.nullable ? ["None"] : []), ...names, shown])]}
          value={shown}
          onChoose={choose}
        />
      </Row>
      <div className="regraft-parts">
        {parts.filter(offered).map((part) => (
          <SettingControl
            key={`${shown} ${part.name}`}
            field={part}
            within={label}
            value={part.name in present ? (present[part.name] ?? null) : part.start}
            onCommit={(next) =>
              onCommit(
                { ...(object ?? chosen(shown, {})), settings: { ...present, [part.name]: next } },
                { [part.name]: next },
              )
            }
          />
        ))}
      </div>
    </>
  );
}

/** What could stand in for a wrapped layer: another recurrent one for a recurrent one, and a cell for a cell. */
function wrappable(entries: PaletteEntry[], present: string): string[] {
  const kindOf = ({ name, group }: PaletteEntry) =>
    name.endsWith("Cell") ? "cell" : group === "Recurrent" ? group : "";
  const kind = entries.filter(({ name }) => name === present).map(kindOf)[0];
  return entries.filter((entry) => !entry.merges && (kind ?? kindOf(entry)) === kindOf(entry)).map(({ name }) => name);
}

/** The common settings, and the others behind a fold. */
export function SettingControls({
  fields,
  render,
}: {
  fields: SettingField[];
  render: (field: SettingField) => ReactNode;
}) {
  const rare = fields.filter(({ common }) => !common);
  return (
    <>
      {fields.filter(({ common }) => common).map(render)}
      {rare.length > 0 && <More>{() => rare.map(render)}</More>}
    </>
  );
}

function More({ children }: { children: () => ReactNode }) {
  const [open, setOpen] = useState(false);
  return (
    <details onToggle={(event) => setOpen(event.currentTarget.open)}>
      <summary>More settings</summary>
      {open && children()}
    </details>
  );
}
