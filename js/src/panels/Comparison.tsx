import { useEffect, useRef, useState } from "react";
import { Button } from "../components/Button";
import { FoldedList } from "../components/Report";
import type { ReplyTo } from "../kernel/connection";
import { useAsk, useIsWorking, useReadOnly, useTrait } from "../kernel/hooks";
import type { ComparisonView } from "../kernel/messages";
import { colourFor } from "../pixels";
import { formatCount, formatLarge, formatMetric, formatSetting, formatShort } from "../text";
import { SizePlot } from "./SizePlot";

/** A checkpoint's name, or null for the control run. */
export type Version = string | null;

/** Some versions beside the present. It is worked out again when others are ticked, and once training rests. */
export function Comparison({ first, onBack }: { first: Version[]; onBack: () => void }) {
  const [ask, readOnly, checkpoints] = [useAsk(), useReadOnly(), useTrait("_checkpoints")];
  const [progress, control, { version }] = [useTrait("_progress"), useTrait("_control"), useTrait("_setup")];
  const [ticked, setTicked] = useState(first);
  const offered = [...checkpoints, ...(control ? [{ name: null, title: "The control run" }] : [])];
  const names = offered.map(({ name }) => name).filter((name) => ticked.includes(name));
  const ofControl = names.includes(null) ? control : null;
  const training = progress.state === "training" || ofControl?.state === "training";
  const reached = [progress.epoch, progress.batch, useTrait("_curves").epochs.at(-1), ofControl?.reached];
  const now = { names: JSON.stringify(names), moment: JSON.stringify([version, progress.data_version, reached]) };
  const [[reply, asked], setReply] = useState<[ReplyTo<"compare"> | null, typeof now | null]>([null, null]);
  const root = useRef<HTMLElement>(null);
  async function compare() {
    setReply([null, now]);
    setReply([await ask({ type: "compare", names }), now]);
  }
  const [stale, ofOthers] = [reply !== null && asked?.moment !== now.moment, asked?.names !== now.names];
  const possible = names.length > 0 && !readOnly;
  const working = useIsWorking();
  useEffect(() => root.current?.querySelector("button")?.focus(), []);
  useEffect(() => {
    if (possible && !working && (asked === null || (reply && (ofOthers || (stale && !training))))) compare();
  });
  const shown = ofOthers ? null : reply;
  const status = !possible ? "Tick a version." : !shown ? "Evaluating…" : stale && "Training has gone on since.";
  return (
    <section className="regraft-section regraft-comparison" aria-label="Comparison" data-stale={stale} ref={root}>
      <div className="regraft-row">
        <Button name="Back" onPress={onBack} />
        <Button name="Compare again" onPress={reply && possible ? compare : null} />
        <p role="status">{!readOnly && status}</p>
      </div>
      {offered.length > 1 || names.length === 0 ? (
        <fieldset className="regraft-row" aria-label="Versions to compare with now" disabled={readOnly}>
          {offered.map(({ name, title }) => (
            <label key={JSON.stringify(name)} title={title}>
              <input
                type="checkbox"
                checked={names.includes(name)}
                onChange={({ target }) =>
                  setTicked(target.checked ? [...names, name] : names.filter((each) => each !== name))
                }
              />
              <span>{name ?? "control"}</span>
            </label>
          ))}
        </fieldset>
      ) : null}
      {shown?.error && (
        <div role="alert" data-kind="error">
          {shown.error}
        </div>
      )}
      {shown?.result && (
        <>
          <Versions comparison={shown.result} />
          <SizePlot comparison={shown.result} />
          {shown.result.names.length === 2 && <Differences comparison={shown.result} />}
          {shown.result.notes.map((note) => (
            <p key={note}>{note}</p>
          ))}
        </>
      )}
    </section>
  );
}

function Versions({ comparison: { names, epochs, params, flops, metrics } }: { comparison: ComparisonView }) {
  const columns: [string, string[]][] = [
    ["parameters", params.map(formatCount)],
    ["FLOPs", flops.map((each) => formatLarge(each, flops))],
    ...metrics.map(([name, values]): [string, string[]] => [name, values.map((each) => formatMetric(each, values))]),
    ["epochs", epochs.map(formatCount)],
  ];
  return (
    // biome-ignore lint/a11y/noNoninteractiveTabindex: it scrolls, so the keyboard must reach it
    <div className="regraft-versions" tabIndex={0}>
      <table aria-label="Side by side">
        <thead>
          <tr>
            <td />
            {columns.map(([name], column) => (
              <th key={column} scope="col">
                {name}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {names.map((name, row) => (
            <tr key={row}>
              <th scope="row">
                <b style={{ borderColor: colourFor(row) }}>{row + 1}</b> {name}
              </th>
              {columns.map(([, texts], column) => (
                <td key={column}>{texts[row]}</td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}

function Differences({ comparison: { added, removed, renamed, changed, moved } }: { comparison: ComparisonView }) {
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
      <div>
        {found.length === 0 && <p>The graphs are the same.</p>}
        {found.map(([group, tag, texts]) => (
          <div key={group} data-group={group}>
            <em data-tag={tag}>{group}</em>
            <FoldedList texts={texts} thing={group === "changed" ? "setting" : "layer"} separator="; " />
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
    </>
  );
}
