import { type FormEvent, useState } from "react";
import { Button, IconButton, Question } from "../components/Button";
import { Swatch } from "../components/Swatch";
import { focusedElement } from "../focus";
import { useAsk, useReadOnly, useTrait, useUnanswered } from "../kernel/hooks";
import type { CheckpointView } from "../kernel/messages";
import { lookOf } from "../overlays";
import { counted, formatLarge, formatMetric } from "../text";
import { Comparison, type Version } from "./Comparison";
import { ControlRun } from "./ControlRun";

/** Checkpoints, latest first, and the control run. `epochs` are the toolbar's. */
export function Timeline({ epochs }: { epochs: number | null }) {
  const [checkpoints, readOnly] = [useTrait("_checkpoints"), useReadOnly()];
  const [compared, setCompared] = useState<{ names: Version[]; from: Element | null } | null>(null);
  const compare = (...names: Version[]) => setCompared({ names, from: focusedElement() });
  function back() {
    const from = compared?.from;
    setCompared(null);
    requestAnimationFrame(() => from instanceof HTMLElement && from.focus());
  }
  return (
    <>
      {compared && <Comparison first={compared.names} onBack={back} />}
      <div hidden={compared !== null}>
        <ControlRun epochs={epochs} onCompare={() => compare(null)} />
        <section className="regraft-section">
          {!readOnly && <Taking names={checkpoints.map(({ name }) => name)} />}
          {checkpoints.length > 0 && !readOnly && (
            <div className="regraft-entry">
              <Teacher checkpoints={checkpoints} />
              <Button name="Compare all" onPress={() => compare(...checkpoints.map(({ name }) => name))} />
            </div>
          )}
          <ol className="regraft-timeline" aria-label="Checkpoints" hidden={checkpoints.length === 0}>
            {checkpoints.toReversed().map((each) => (
              <Row key={each.name} checkpoint={each} onCompare={() => compare(each.name)} />
            ))}
          </ol>
          <p>
            {checkpoints.length
              ? "Click one to rewind to it; Undo takes that back. Tick it to see its curve."
              : "There are no checkpoints yet. They are also taken by themselves when training follows an edit."}
          </p>
        </section>
      </div>
    </>
  );
}

function Teacher({ checkpoints }: { checkpoints: CheckpointView[] }) {
  const ask = useAsk();
  const [teacher, choose] = useUnanswered(useTrait("_teacher"), (name) => ask({ type: "teacher", name }));
  return (
    <label title="Train also learns from the outputs of this checkpoint">
      Teacher
      <select aria-label="Teacher" value={teacher ?? ""} onChange={({ target }) => choose(target.value || null)}>
        <option value="">None</option>
        {checkpoints.map(({ name, title }) => (
          <option key={name} value={name}>
            {title}
          </option>
        ))}
      </select>
    </label>
  );
}

function Taking({ names }: { names: string[] }) {
  const [ask, [typed, setTyped]] = [useAsk(), useState("")];
  const [asking, setAsking] = useState<string | null>(null);
  const [unanswered, setUnanswered] = useState<string[]>([]);
  async function take(name: string) {
    setUnanswered((old) => [...old, name]);
    const { error } = await ask({ type: "checkpoint", name: name || null });
    setUnanswered((old) => old.toSpliced(old.indexOf(name), 1));
    if (error === null) setTyped((now) => (now.trim() === name ? "" : now));
  }
  function onSubmit(event: FormEvent) {
    event.preventDefault();
    const name = typed.trim();
    if (name && [...names, ...unanswered].includes(name)) setAsking(name);
    else take(name);
  }
  return (
    <>
      <form className="regraft-entry" onSubmit={onSubmit}>
        <input
          aria-label="Checkpoint name"
          placeholder="Name (optional)"
          value={typed}
          spellCheck={false}
          autoComplete="off"
          onChange={(event) => {
            setTyped(event.target.value);
            setAsking(null);
          }}
        />
        <button type="submit">Take checkpoint</button>
      </form>
      {asking && (
        <Question
          text={`There is a checkpoint "${asking}" already.`}
          yes="Replace it"
          no="Keep it"
          onAnswer={(replace) => {
            setAsking(null);
            if (replace) take(asking);
          }}
        />
      )}
    </>
  );
}

function Row({ checkpoint, onCompare }: { checkpoint: CheckpointView; onCompare: () => void }) {
  const [ask, readOnly] = [useAsk(), useReadOnly()];
  const [asking, setAsking] = useState(false);
  const { name, title, automatic, on_host: onHost, epoch, params, flops, metric } = checkpoint;
  const slot = useTrait("_overlaid").indexOf(name);
  const [ticked, tick] = useUnanswered(slot >= 0, (shown) => ask({ type: "overlay", name, shown }));
  const others = useTrait("_checkpoints").map((each) => each.metric?.[1] ?? null);
  const facts = [
    `epoch ${epoch}`,
    counted(params, "parameter"),
    `${formatLarge(flops)} FLOPs`,
    metric && `${metric[0]}${checkpoint.changed_since ? " was" : ""} ${formatMetric(metric[1], others)}`,
    onHost && "on the host",
  ];
  return (
    <li data-automatic={automatic}>
      <Button
        name={title}
        title={`Rewind to "${name}"`}
        onPress={readOnly ? null : () => ask({ type: "rewind", name })}
      >
        <span>{title}</span>{" "}
        <small className="regraft-facts">{facts.map((fact) => fact && <span key={fact}>{fact}</span>)}</small>
      </Button>
      <label title="Overlay its curve">
        {slot >= 0 && <Swatch look={lookOf(slot)} />}
        <input
          type="checkbox"
          aria-label={`Overlay ${title}`}
          checked={ticked}
          disabled={readOnly}
          onChange={(event) => tick(event.target.checked)}
        />
      </label>
      <IconButton name={`Compare ${title} with now`} icon="compare" onPress={readOnly ? null : onCompare} />
      <IconButton name={`Forget ${title}`} icon="cross" onPress={readOnly ? null : () => setAsking(true)} />
      {asking && (
        <Question
          text="This cannot be undone."
          yes="Forget it"
          no="Keep it"
          onAnswer={(forget) => {
            setAsking(false);
            if (forget) ask({ type: "forget", name });
          }}
        />
      )}
    </li>
  );
}
