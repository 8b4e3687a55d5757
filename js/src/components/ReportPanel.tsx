import type { Details } from "../protocol";
import { formatCount } from "../text";

const GROUPS = ["kept", "resized", "refitted", "new", "dropped"] as const;
const SHOWN = 8;

export function ReportPanel({ details: { report, params } }: { details: Details }) {
  if (!report) {
    return (
      <section className="regraft-panel">
        <header>{formatCount(params)} parameters</header>
        <p>Select a layer to change its settings, or press Delete to remove it. Press + on an edge to add one.</p>
      </section>
    );
  }
  return (
    <section className="regraft-panel" aria-label="Last edit" aria-live="polite">
      <header>
        {report.title}{" "}
        <small>
          {formatCount(report.params_before)} → {formatCount(report.params_after)} parameters
        </small>
      </header>
      <div>
        {GROUPS.filter((group) => report[group].length > 0).map((group) => (
          <div key={group} data-group={group}>
            <em data-tag={group}>{group}</em>
            <p>
              {report[group].slice(0, SHOWN).join(", ")}
              {report[group].length > SHOWN && ` and ${report[group].length - SHOWN} more`}
            </p>
          </div>
        ))}
      </div>
      {report.notes.map((note) => (
        <p key={note}>{note}</p>
      ))}
    </section>
  );
}
