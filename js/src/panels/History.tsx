import { Button } from "../components/Button";
import { useAsk, usePending, useReadOnly, useTrait } from "../kernel/hooks";
import { capitalised } from "../text";

/** Latest first. Those that are undone stay above the one in force until the next edit. */
export function History() {
  const [{ done, undone }, ask, readOnly] = [useTrait("_edits"), useAsk(), useReadOnly()];
  // An edit that is on its way takes the place of those that are undone.
  const editing = usePending().some(({ doing, paths }) => paths.length > 0 && !["undoing", "redoing"].includes(doing));
  const steps = [...["the model as it was opened", ...done, ...undone].entries()].reverse();
  return (
    <ol className="regraft-section regraft-history" aria-label="Edits" reversed start={steps.length - 1}>
      {steps.map(([to, action]) => (
        <li key={to}>
          <Button
            name={capitalised(action)}
            aria-current={to === done.length}
            data-undone={to > done.length}
            onPress={readOnly || (editing && to > done.length) ? null : () => ask({ type: "travel", to })}
          >
            {capitalised(action)} {to > done.length && <small>undone</small>}
          </Button>
        </li>
      ))}
    </ol>
  );
}
