import { useId, useRef, useState } from "react";
import type { Layer } from "../graph";
import type { Send } from "../kernel";
import type { Json } from "../protocol";
import { formatSetting, parseSetting } from "../text";

const isRare = ([key, value]: [string, Json]) =>
  value === null || key === "dtype" || (typeof value === "object" && !Array.isArray(value));

export function Inspector({ layer, send, onRenamed }: { layer: Layer; send: Send; onRenamed: () => void }) {
  // A nested model's other keys are its graph.
  const nested = Array.isArray(layer.settings.layers);
  const settings = Object.entries(layer.settings).filter(([key]) => !nested || key === "name" || key === "trainable");
  const rare = settings.filter(isRare);
  const field = ([key, value]: [string, Json]) => {
    const commit = (next: Json) => {
      if (key === "name" && document.activeElement?.closest(".regraft-fields")) onRenamed();
      return send({ type: "update", name: layer.name, settings: { [key]: next } });
    };
    return <Field key={key} name={key} value={value} onCommit={commit} />;
  };
  return (
    <section className="regraft-panel" aria-label="Layer settings">
      <header>
        {layer.name} <small>{layer.type}</small>
      </header>
      <div className="regraft-fields">{settings.filter((setting) => !isRare(setting)).map(field)}</div>
      {rare.length > 0 && (
        <details>
          <summary>More settings</summary>
          <div className="regraft-fields">{rare.map(field)}</div>
        </details>
      )}
    </section>
  );
}

function Field({ name, value, onCommit }: { name: string; value: Json; onCommit: (value: Json) => Promise<boolean> }) {
  const id = useId();
  const actual = formatSetting(value);
  // What is being typed stands in for the actual value until the kernel has answered, yes or no.
  const [typed, setTyped] = useState<string | null>(null);
  const sent = useRef<string | null>(null);

  async function commit() {
    if (typed === null || typed === sent.current) return;
    sent.current = typed;
    if (typed !== actual) await onCommit(name === "name" ? typed : parseSetting(typed));
    sent.current = null;
    setTyped((now) => (now === typed ? null : now));
  }

  return (
    <label htmlFor={id}>
      <span title={name}>{name}</span>
      {typeof value === "boolean" ? (
        <input id={id} type="checkbox" checked={value} onChange={(event) => onCommit(event.target.checked)} />
      ) : (
        <input
          id={id}
          value={typed ?? actual}
          spellCheck={false}
          onChange={(event) => setTyped(event.target.value)}
          onBlur={commit}
          onKeyDown={({ key }) => (key === "Enter" ? commit() : key === "Escape" && setTyped(null))}
        />
      )}
    </label>
  );
}
