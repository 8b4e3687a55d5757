import { memo, useEffect, useMemo, useRef, useState } from "react";
import uPlot from "uplot";
import { aligned, ceilingsOf, marksOf, seriesOf, valueAt } from "../curves";
import { parsed, useReadOnly, useTrait } from "../kernel/hooks";
import { metricsOf, overlaid, runsOf } from "../overlays";
import { colourFor } from "../pixels";
import { endOf, options, PADDING } from "../plotting";
import { useSize } from "../size";
import { formatMetric, formatShort } from "../text";
import { Swatch } from "./Swatch";

export const Chart = memo(function Chart() {
  const [curves, batches] = [useTrait("_curves"), useTrait("_batches")];
  const [overlays, control] = [useTrait("_overlays"), useTrait("_control_curves")];
  const runs = useMemo(() => runsOf(curves, parsed(overlays), control), [curves, overlays, control]);
  const [metrics, [chosen, setChosen]] = [metricsOf(runs), useState("")];
  const metric = metrics.includes(chosen) ? chosen : metrics[0];
  const series = useMemo(
    () => (metric === undefined ? seriesOf(curves, parsed(batches)) : overlaid(runs, metric)),
    [curves, batches, runs, metric],
  );
  const [log, setLog] = useState(false);
  const [hover, setHover] = useState<number | null>(null);
  const ceilings = useMemo(() => ceilingsOf(series, log ? 1e6 : 1e3), [series, log]);
  const data = useMemo(() => aligned(series, log, ceilings), [series, log, ceilings]);
  const peak = (ceilings.loss ?? ceilings.metric)?.peak;
  const frame = useRef<HTMLDivElement>(null);
  const size = useSize(frame);
  const plot = useRef<{ chart: uPlot; key: string } | null>(null);

  useEffect(() => {
    if (!frame.current || !size) return;
    const key = JSON.stringify([size, log, ceilings, series.map(({ name, metric, badge }) => [name, metric, badge])]);
    if (plot.current?.key === key) return plot.current.chart.setData(data);
    plot.current?.chart.destroy();
    plot.current = null;
    // A rewind can go back to before any training.
    if (series.length === 0) return;
    const em = Number.parseFloat(getComputedStyle(frame.current).fontSize);
    plot.current = { chart: new uPlot(options(series, size, em, log, ceilings, setHover), data, frame.current), key };
  }, [series, data, size, log, ceilings]);
  useEffect(() => () => plot.current?.chart.destroy(), []);

  const compared = metric === undefined ? [] : series.map((each) => valueAt(each, hover));
  const end = endOf(data[0].at(-1) ?? 0);
  return (
    <figure className="regraft-chart" aria-label="Loss and metrics by epoch" data-epochs={curves.epochs.at(-1) ?? 0}>
      <figcaption hidden={series.length === 0} data-overlaid={metric !== undefined}>
        {metric !== undefined && (
          <select aria-label="Metric to overlay" value={metric} onChange={(event) => setChosen(event.target.value)}>
            {metrics.map((name) => (
              <option key={name}>{name}</option>
            ))}
          </select>
        )}
        {series.map((each) => {
          const value = formatMetric(valueAt(each, hover), compared);
          return (
            <span key={each.badge ?? each.name} data-style={each.style} data-ended={valueAt(each, null) === null}>
              {each.style === "run" ? <Swatch look={each} /> : <i style={{ borderColor: colourFor(each.colour) }} />}
              <span title={each.name}>{each.name}</span> <b>{value}</b>
            </span>
          );
        })}
        {peak !== undefined && <small>off the scale: {formatShort(peak)}</small>}
      </figcaption>
      <div className="regraft-plot" ref={frame}>
        {series.length === 0 ? (
          <Invitation />
        ) : (
          <div className="regraft-marks" style={{ inset: `${PADDING.top}em ${PADDING.axis}em ${PADDING.bottom}em` }}>
            {marksOf(curves, (end * 16) / (size?.width ?? 300)).map(({ at, titles }) => (
              <div
                key={at}
                className="regraft-mark"
                style={{ left: `${(100 * at) / end}%` }}
                data-early={at < end / 10}
              >
                <span title={titles.join("\n")}>{titles.length > 1 ? `${titles.length} edits` : titles[0]}</span>
              </div>
            ))}
            {hover !== null && <output>epoch {formatShort(hover, [Math.round(hover)])}</output>}
          </div>
        )}
      </div>
      {series.length > 0 && (
        <button
          type="button"
          className="regraft-log"
          aria-label="Log scale"
          aria-pressed={log}
          onClick={() => setLog(!log)}
        >
          log
        </button>
      )}
    </figure>
  );
});

function Invitation() {
  const { state, has_data: hasData } = useTrait("_progress");
  const idle = hasData ? "Press Train to see the loss fall." : "Assign editor.data to train.";
  const words = state === "idle" ? idle : "The loss shows after the first batch.";
  return <p>{useReadOnly() ? "It has not been trained." : words}</p>;
}
