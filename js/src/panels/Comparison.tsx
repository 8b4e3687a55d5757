import { useCallback, useEffect, useRef, useState } from "react";
import { Button } from "../components/Button";
import { useAsk, useReadOnly } from "../kernel/hooks";
import type { Comparison, Reply } from "../kernel/protocol";
import { formatCount, formatMetric, formatSetting, formatShort } from "../text";

/** A checkpoint, or with no name the control run, beside the model as it was when the kernel was asked. */
export function ComparisonView({ name, onBack }: { name: string | null; onBack: () => void }) {
  const [ask, readOnly] = [useAsk(), useReadOnly()];
  const [reply, setReply] = useState<Reply<Comparison> | null>(null);
  const root = useRef<HTMLElement>(null);
  const compare = useCallback(async () => {
    setReply(null);
    setReply(await ask<Comparison>({ type: "compare", name }));
  }, [ask, name]);
  useEffect(() => {
    root.current?.querySelector("button")?.focus();
    compare();
  }, [compare]);
  return (
    <section className="regraft-section regraft-comparison" aria-label="Comparison" ref={root}>
      <div className="regraft-row">
        <Button name="Back" onPress={onBack} />
        <Button name="Compare again" onPress={reply && !readOnly ? compare : null} />
        <p role="status">{reply === null && "Evaluating both…"}</p>
      </div>
      {reply?.error && (
        <div role="alert" data-kind="error">
          {reply.error}
        </div>
      )}
      {reply?.result && <Sides comparison={reply.result} />}
    </section>
  );
}

function Sides({ comparison }: { comparison: Comparison }) {
  const { names, epochs, params, metrics, added, removed, renamed, changed, moved, notes } = comparison;
  const rows: [string, (number | null)[], (value: number) => string][] = [
    ["epochs", epochs, formatCount],
    ["parameters", params, formatCount],
    ...metrics.map(([name, ...values]): (typeof rows)[0] => [name, values, formatMetric]),
  ];
  const differences: [string, string, string[]][] = [
    ["added", "new", added],
    ["removed", "dropped", removed],
    ["renamed", "kept", renamed.map(([from, to]) => `${from} → ${to}`)],
    [
      "changed",
      "resized",
      changed.map(([path, setting, ...values]) => `${path}: ${setting} ${values.map(formatSetting).join(" → ")}`),
    ],
  ];
  const found = differences.filter(([, , texts]) => texts.length > 0);
  const furthest = Math.max(1, ...moved.map(([, distance]) => (typeof distance === "number" ? distance : 0)));
  return (
    <>
      <table aria-label="Side by side">
        <thead>
          <tr>
            <td />
            {names.map((name, side) => (
              <th key={side} scope="col">
                {name}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {rows.map(([name, values, format], row) => (
            <tr key={row}>
              <th scope="row">{name}</th>
              {values.map((value, side) => (
                <td key={side}>{value === null ? "–" : format(value)}</td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
      <div>
        {found.length === 0 && <p>The graphs are the same.</p>}
        {found.map(([group, tag, texts]) => (
          <div key={group} data-group={group}>
            <em data-tag={tag}>{group}</em>
            <p>{texts.join("; ")}</p>
          </div>
        ))}
      </div>
      {moved.length > 0 && (
        <table>
          <caption>How far each layer's weights moved</caption>
          <tbody>
            {moved.map(([path, distance]) => (
              <tr key={path}>
                <th scope="row">{path}</th>
                <td>{typeof distance === "number" && <i style={{ width: `${(100 * distance) / furthest}%` }} />}</td>
                <td>{typeof distance === "string" ? distance : `${formatShort(100 * distance)}%`}</td>
              </tr>
            ))}
          </tbody>
        </table>
      )}
      {notes.map((note) => (
        <p key={note}>{note}</p>
      ))}
    </>
  );
}
