import { useEffect, useRef, useState } from "react";
import { Button } from "../components/Button";
import type { ReplyTo } from "../kernel/connection";
import { useAsk, useReadOnly, useTrait } from "../kernel/hooks";
import type { ComparisonView } from "../kernel/messages";
import { formatCount, formatMetric, formatSetting, formatShort } from "../text";

/** A checkpoint, or with no name the control run, beside the present. It is worked out again once training rests. */
export function Comparison({ name, onBack }: { name: string | null; onBack: () => void }) {
  const [ask, readOnly] = [useAsk(), useReadOnly()];
  const [progress, control, { version }] = [useTrait("_progress"), useTrait("_control"), useTrait("_setup")];
  const training = progress.state === "training" || (name === null && control?.state === "training");
  const reached = [
    progress.epoch,
    progress.batch,
    useTrait("_curves").epochs.at(-1),
    name === null && control?.reached,
  ];
  const now = JSON.stringify([version, progress.data_version, reached]);
  const [[reply, asked], setReply] = useState<[ReplyTo<"compare"> | null, string | null]>([null, null]);
  const root = useRef<HTMLElement>(null);
  async function compare() {
    setReply([null, now]);
    setReply([await ask({ type: "compare", name }), now]);
  }
  const stale = reply !== null && asked !== now;
  useEffect(() => root.current?.querySelector("button")?.focus(), []);
  useEffect(() => {
    if (asked === null || (stale && !training && !readOnly)) compare();
  });
  return (
    <section className="regraft-section regraft-comparison" aria-label="Comparison" data-stale={stale} ref={root}>
      <div className="regraft-row">
        <Button name="Back" onPress={onBack} />
        <Button name="Compare again" onPress={reply && !readOnly ? compare : null} />
        <p role="status">{reply === null ? "Evaluating both…" : stale && "Training has gone on since."}</p>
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

function Sides({ comparison }: { comparison: ComparisonView }) {
  const { names, epochs, params, metrics, added, removed, renamed, changed, moved, notes } = comparison;
  const rows: [string, string[]][] = [
    ["epochs", epochs.map(formatCount)],
    ["parameters", params.map(formatCount)],
    ...metrics.map(([name, ...values]): [string, string[]] => [name, values.map((each) => formatMetric(each, values))]),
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
          {rows.map(([name, texts], row) => (
            <tr key={row}>
              <th scope="row">{name}</th>
              {texts.map((text, side) => (
                <td key={side}>{text}</td>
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
