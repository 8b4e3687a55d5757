import { PictureView } from "../components/PictureView";
import { useInsight, useReadOnly, useStale } from "../kernel/hooks";
import { counted, formatShare, formatShort } from "../text";
import { BoundaryPlot, Confusion, ScatterPlot } from "./Plots";
import { SideBySideView } from "./SideBySide";
import { Continuation, TextView, visible } from "./Text";

/** The one picture that says most, to stand beside the chart. */
export function ResultsThumbnail() {
  const outcome = useInsight("outcome");
  const [stale, { boundary, confusion, scatter, side_by_side: pictures, text }] = [useStale(outcome), outcome];
  if (!boundary && !confusion && !scatter && !pictures) return null;
  const [first] = text?.rows ?? [];
  return (
    <div className="regraft-results-thumbnail" data-stale={stale}>
      {boundary ? (
        <BoundaryPlot boundary={boundary} />
      ) : pictures ? (
        <SideBySideView view={pictures} />
      ) : first?.continuation ? (
        <Continuation row={first} />
      ) : confusion ? (
        <Confusion confusion={confusion} small />
      ) : (
        scatter && <ScatterPlot scatter={scatter} />
      )}
      {confusion && <small>{formatShare(confusion.accuracy)} right</small>}
    </div>
  );
}

interface Props {
  /** Whether the thumbnail is on screen too, so that its picture need not be repeated. */
  hasThumbnail: boolean;
  onOutput: (output: number) => void;
  onRow: (row: number) => void;
}

export function Results({ hasThumbnail, onOutput, onRow }: Props) {
  const [outcome, readOnly] = [useInsight("outcome"), useReadOnly()];
  const stale = useStale(outcome);
  const { outputs = [], output, rows, source, reason, boundary, confusion, samples = [], scatter } = outcome;
  const { side_by_side: pictures, text } = outcome;
  const cut = confusion && confusion.total_classes > confusion.classes.length;
  return (
    <section className="regraft-section" aria-label="Results" data-stale={stale}>
      {outputs.length > 1 && (
        <select aria-label="Output" value={output} onChange={(event) => onOutput(Number(event.target.value))}>
          {[...outputs.entries()].map(([index, name]) => (
            <option key={index} value={index}>
              {name}
            </option>
          ))}
        </select>
      )}
      <p>
        {reason ??
          (rows === undefined
            ? readOnly
              ? "Predictions need a kernel."
              : "Looking…"
            : `On ${counted(rows, "row")} of the ${source} data.`)}
      </p>
      {text && <TextView text={text} onRow={onRow} />}
      <div className="regraft-figures regraft-results">
        {pictures && <SideBySideView view={pictures} onRow={onRow} />}
        {boundary && !hasThumbnail && <BoundaryPlot boundary={boundary} />}
        {scatter && (boundary || pictures || !hasThumbnail) && <ScatterPlot scatter={scatter} />}
        {confusion && (
          <figure>
            <Confusion confusion={confusion} names={text?.classes.map(visible)} />
            <small>
              True down, predicted across. {formatShare(confusion.accuracy)} right.
              {cut && ` ${confusion.classes.length} of ${confusion.total_classes} classes.`}
            </small>
          </figure>
        )}
        <ul
          className="regraft-samples"
          data-classes={Boolean(confusion)}
          aria-label="Sample predictions"
          hidden={samples.length === 0}
        >
          {samples.map(({ row, picture, label, predicted, confidence }) => {
            const wrong = Boolean(confusion) && predicted !== label;
            const [guess, truth] = [formatShort(predicted, [label]), formatShort(label, [predicted])];
            const words = `Sample ${row}: predicted ${guess}, true ${truth}`;
            return (
              <li key={row}>
                <button
                  type="button"
                  data-wrong={wrong}
                  aria-label={words}
                  title={`${words}. Click for its activations.`}
                  onClick={() => onRow(row)}
                >
                  {picture && !boundary && <PictureView picture={picture} />}
                  <b>{guess}</b>
                  <small>
                    {wrong || confidence === null ? `${wrong ? "not" : "true"} ${truth}` : formatShare(confidence)}
                  </small>
                </button>
              </li>
            );
          })}
        </ul>
      </div>
    </section>
  );
}
