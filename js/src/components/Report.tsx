import { groupsIn } from "../graph/changes";
import type { ReportView } from "../kernel/messages";
import { formatCount } from "../text";

const SHOWN = 8;

const sizes = (report: ReportView) =>
  `${formatCount(report.params_before)} → ${formatCount(report.params_after)} parameters`;

/** How many weights are in each group. */
export function ReportLine({ report }: { report: ReportView }) {
  return (
    <span className="regraft-counts">
      {groupsIn(report).map((group) => (
        <em key={group} data-tag={group} title={report[group].slice(0, SHOWN).join(", ")}>
          {report[group].length} {group}
        </em>
      ))}
      <small>{sizes(report)}</small>
    </span>
  );
}

export function ReportDetails({ report }: { report: ReportView }) {
  return (
    <section className="regraft-section" aria-label="Last edit">
      <header>
        {report.title} <small>{sizes(report)}</small>
      </header>
      <div>
        {groupsIn(report).map((group) => (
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
