import { isLoss } from "../curves";
import { groupsIn } from "../graph/changes";
import type { ReportView } from "../kernel/messages";
import { counted, formatCount, formatLarge, formatMetric, listed, MOST_LISTED } from "../text";

/** A long one is counted, and unfolds to all of its texts. */
export function FoldedList({ texts, thing, separator = ", " }: { texts: string[]; thing: string; separator?: string }) {
  const all = <p>{texts.join(separator)}</p>;
  if (texts.length <= MOST_LISTED) return all;
  return (
    <details>
      <summary>{counted(texts.length, thing)}</summary>
      {all}
    </details>
  );
}

export function Sizes({ report }: { report: ReportView }) {
  const { params_before: params, params_after: paramsAfter, flops_before: flops, flops_after: flopsAfter } = report;
  return (
    <small className="regraft-sizes">
      <span>
        {formatCount(params)} → {formatCount(paramsAfter)} parameters,
      </span>{" "}
      <span>
        {formatLarge(flops, [flopsAfter])} → {formatLarge(flopsAfter, [flops])} FLOPs
      </span>
    </small>
  );
}

/** A preview's loss and first metrics, before and after, or why there are none. */
export function Scores({ report }: { report: ReportView }) {
  const metrics = Object.keys(report.after).sort(
    (one, other) => Number(other === "loss") - Number(one === "loss") || Number(isLoss(other)) - Number(isLoss(one)),
  );
  if (metrics.length === 0) return <p>{report.notes.at(-1)}</p>;
  return (
    <p className="regraft-scores">
      {metrics.slice(0, 3).map((name) => {
        const [before = null, after = 0] = [report.before[name], report.after[name]];
        return (
          <span key={name}>
            {name} {formatMetric(before, [after])} → <b>{formatMetric(after, [before])}</b>{" "}
          </span>
        );
      })}
    </p>
  );
}

/** How many weights are in each group. */
export function ReportLine({ report }: { report: ReportView }) {
  return (
    <span className="regraft-counts">
      {groupsIn(report).map((group) => (
        <em key={group} data-tag={group} title={listed(report[group])}>
          {report[group].length} {group}
        </em>
      ))}
      <Sizes report={report} />
    </span>
  );
}

export function ReportDetails({ report }: { report: ReportView }) {
  return (
    <section className="regraft-section" aria-label="Last edit">
      <header>
        {report.title} <Sizes report={report} />
      </header>
      <div>
        {groupsIn(report).map((group) => (
          <div key={group} data-group={group}>
            <em data-tag={group}>{group}</em>
            <FoldedList texts={report[group]} thing="weight" />
          </div>
        ))}
      </div>
      {report.notes.map((note) => (
        <p key={note}>{note}</p>
      ))}
    </section>
  );
}
