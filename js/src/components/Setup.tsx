/** How the model trains. All of it can be changed while it does. */

import { memo, useId } from "react";
import { useAsk, useReadOnly, useTrait, useUnanswered } from "../kernel/hooks";
import type { LabelsView } from "../kernel/messages";
import { parseSetting } from "../text";
import { Menu } from "./Menu";
import { TypedInput } from "./TypedInput";

const ALIASES: Record<string, string> = { mse: "meansquarederror", mae: "meanabsoluteerror", huber_loss: "huber" };

export const Setup = memo(function Setup({
  confirms,
  onConfirms,
}: {
  confirms: boolean;
  onConfirms: (confirms: boolean) => void;
}) {
  const [setup, progress, catalog] = [useTrait("_setup"), useTrait("_progress"), useTrait("_catalog")];
  const [ask, id] = [useAsk(), useId()];
  const [repair, setRepair] = useUnanswered(progress.repair, (value) => ask({ type: "set", name: "repair", value }));
  const number = (name: string, label: string, value: number | null, note?: string) => (
    <label htmlFor={id + name} title={note}>
      {label}
      <TypedInput
        id={id + name}
        inputMode="decimal"
        texts={[String(value ?? "")]}
        onCommit={([text = ""]) => {
          const parsed = parseSetting(text);
          return ask({ type: "set", name, value: typeof parsed === "number" ? parsed : text });
        }}
      />
    </label>
  );
  return (
    <fieldset className="regraft-setup" aria-label="Training settings" disabled={useReadOnly()}>
      <Choice
        label="Optimizer"
        names={catalog.optimizers}
        value={setup.optimizer}
        onChoose={(value) => ask({ type: "set", name: "optimizer", value })}
      />
      {number(
        "learning_rate",
        progress.scheduled ? "Scheduled rate" : "Learning rate",
        progress.learning_rate,
        "A number takes the place of a schedule",
      )}
      {setup.losses.map(({ output, name, labels }, index) => {
        const of = setup.losses.length > 1 ? ` of ${output}` : "";
        return (
          <span key={index} className="regraft-output-setup">
            {labels && (
              <Labels
                label={`Labels${of}`}
                view={labels}
                onChoose={(array) => ask({ type: "labels", output: index, array })}
              />
            )}
            <Choice
              label={`Loss${of}`}
              title={setup.inferred ? "Inferred from the output and the labels" : undefined}
              names={catalog.losses}
              value={name || "none"}
              onChoose={(type) => ask({ type: "loss", class_name: type, output: index })}
            />
          </span>
        );
      })}
      {number("batch_size", "Batch size", progress.batch_size, "A new size takes effect with the next epoch")}
      <label title="Carry weights through edits, and refit them">
        <input type="checkbox" checked={repair} onChange={(event) => setRepair(event.target.checked)} />
        Repair
      </label>
      <label title="Preview each edit that may lose weights, and wait for Apply">
        <input type="checkbox" checked={confirms} onChange={(event) => onConfirms(event.target.checked)} />
        Ask first
      </label>
      {setup.losses.map(
        ({ labels }, index) =>
          labels?.problem && (
            <p key={index} className="regraft-misfit" role="status">
              {labels.problem}
            </p>
          ),
      )}
    </fieldset>
  );
});

const [NONE, OPEN] = ["none", "choose…"];

const described = (array: string) => (array.startsWith("x") ? `${array} (the input)` : array);

function Labels({
  label,
  view,
  onChoose,
}: {
  label: string;
  view: LabelsView;
  onChoose: (array: string | null) => Promise<unknown>;
}) {
  const id = useId();
  return (
    <label title="What this output learns from: the data's labels (y), its input (x), or nothing" htmlFor={id}>
      {label}
      <Menu
        id={id}
        aria-label={label}
        aria-invalid={view.problem !== ""}
        options={[...(view.open ? [OPEN] : []), ...view.arrays.map(described), NONE]}
        value={view.open ? OPEN : view.chosen === null ? NONE : described(view.chosen)}
        onChoose={(text) =>
          text === OPEN ? undefined : onChoose(view.arrays.find((array) => described(array) === text) ?? null)
        }
      />
    </label>
  );
}

interface ChoiceProps {
  label: string;
  title?: string;
  names: string[];
  /** A class, or a function such as `mean_squared_error`. */
  value: string;
  onChoose: (name: string) => Promise<unknown>;
}

function Choice({ label, title, names, value, onChoose }: ChoiceProps) {
  const id = useId();
  const plain = ALIASES[value] ?? value.replaceAll("_", "").toLowerCase();
  const known = names.find((name) => name.toLowerCase() === plain);
  return (
    <label title={title} htmlFor={id}>
      {label}
      <Menu
        id={id}
        aria-label={label}
        options={known ? names : [value, ...names]}
        value={known ?? value}
        onChoose={onChoose}
      />
    </label>
  );
}
