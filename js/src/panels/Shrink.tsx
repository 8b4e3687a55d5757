/** Narrowing the whole model to a budget, or scaling all of its widths. */

import { type FormEvent, useId } from "react";
import { Button } from "../components/Button";
import { useAsk, useIsWorking, useTrait } from "../kernel/hooks";
import type { ShrinkRequest } from "../kernel/messages";
import { type Budget, requestFor } from "../shrinking";
import { counted, formatLarge } from "../text";

const MEASURES: [ShrinkRequest["of"], string][] = [
  ["flops", "of the FLOPs"],
  ["params", "of the parameters"],
  ["widths", "of every width"],
];

interface Props {
  budget: Budget;
  onBudget: (budget: Budget) => void;
  selected: string[];
  /** Whether an edit is previewed first, and waits for Apply. */
  confirms: boolean;
}

export function Shrink({ budget, onBudget, selected, confirms }: Props) {
  const [edits, ask, working, id] = [useTrait("_edits"), useAsk(), useIsWorking("shrink"), useId()];
  const change = (changes: Partial<Budget>) => onBudget({ ...budget, ...changes });
  const request = requestFor(budget, selected);
  const start = (preview: boolean) =>
    typeof request === "string" || working ? null : () => ask({ ...request, preview });
  function onSubmit(event: FormEvent) {
    event.preventDefault();
    start(confirms)?.();
  }
  const { of } = budget;
  const outlook = (fraction: number) => {
    if (of === "widths") return `Each hidden layer gets ${fraction} times its units.`;
    const [now, unit] = [edits[of], of === "flops" ? "FLOPs" : "parameters"];
    return `From ${formatLarge(now)} to about ${formatLarge(now * fraction)} ${unit}.`;
  };
  return (
    <form className="regraft-section regraft-shrink" aria-label="Budget" noValidate onSubmit={onSubmit}>
      <div className="regraft-row">
        <label>
          Keep
          <input
            type="number"
            aria-label="Percent to keep"
            min={1}
            value={budget.percent}
            onChange={({ target }) => change({ percent: target.value })}
          />
          %
        </label>
        <select
          aria-label="What to shrink"
          value={of}
          onChange={({ target }) => change({ of: target.value as Budget["of"] })}
        >
          {MEASURES.map(([value, name]) => (
            <option key={value} value={value}>
              {name}
            </option>
          ))}
        </select>
      </div>
      <label hidden={of === "widths"}>
        Widths in multiples of
        <input
          type="number"
          min={1}
          value={budget.multiple}
          onChange={({ target }) => change({ multiple: target.value })}
        />
      </label>
      <label>
        <input
          type="checkbox"
          aria-label="Only the selected layers"
          checked={budget.onlySelected}
          onChange={({ target }) => change({ onlySelected: target.checked })}
        />
        Only the selected layers <small>{counted(selected.length, "layer")}</small>
      </label>
      <p id={id}>{typeof request === "string" ? request : outlook(request.fraction)}</p>
      <div className="regraft-row">
        <button type="submit" className="regraft-primary" aria-disabled={!start(false)} aria-describedby={id}>
          {of === "widths" ? "Scale" : "Shrink"}
        </button>
        <Button name="Preview" onPress={start(true)} />
      </div>
    </form>
  );
}
