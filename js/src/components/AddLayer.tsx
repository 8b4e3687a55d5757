import { type FormEvent, useEffect, useRef, useState } from "react";
import type { Link } from "../graph";
import type { Send } from "../kernel";
import type { Settings } from "../protocol";
import { formatSetting, parseSetting } from "../text";
import { addLabel } from "./LinkEdge";

interface Props {
  link: Link;
  palette: Record<string, Settings>;
  send: Send;
  onDone: () => void;
}

export function AddLayer({ link, palette, send, onDone }: Props) {
  const [type, setType] = useState("Dense");
  const first = useRef<HTMLSelectElement>(null);
  useEffect(() => first.current?.focus({ preventScroll: true }), []);
  const defaults = Object.entries(palette[type] ?? {});

  async function submit(event: FormEvent<HTMLFormElement>) {
    event.preventDefault();
    const form = new FormData(event.currentTarget);
    const settings = Object.fromEntries(defaults.map(([key]) => [key, parseSetting(String(form.get(key)))]));
    event.currentTarget.closest<HTMLElement>(".regraft")?.focus({ preventScroll: true });
    if (await send({ type: "insert", class_name: type, settings, after: link.from, before: link.to })) onDone();
  }

  return (
    <form
      className="regraft-panel"
      aria-label="New layer"
      onSubmit={submit}
      onKeyDown={({ key }) => key === "Escape" && onDone()}
    >
      <header>{addLabel(link)}</header>
      <div className="regraft-fields">
        <label>
          <span>type</span>
          <select ref={first} value={type} onChange={(event) => setType(event.target.value)}>
            {Object.keys(palette).map((name) => (
              <option key={name}>{name}</option>
            ))}
          </select>
        </label>
        {defaults.map(([key, value]) => (
          <label key={`${type}/${key}`}>
            <span>{key}</span>
            <input name={key} defaultValue={formatSetting(value)} spellCheck={false} />
          </label>
        ))}
      </div>
      <footer>
        <button type="submit" className="regraft-primary">
          Add
        </button>
        <button type="button" onClick={onDone}>
          Cancel
        </button>
      </footer>
    </form>
  );
}
