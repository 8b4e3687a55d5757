/** How much each of a layer's units matters, and a slider for each width that previews the model at that width. */

import { type ReactNode, useRef, useState } from "react";
import { Button } from "../components/Button";
import { Scores, Sizes } from "../components/Report";
import { useActions } from "../editing";
import { cancelOnEscape } from "../escape";
import { useLatestAnswer, useReadOnly, useTrait } from "../kernel/hooks";
import type { GestureRequest, Width } from "../kernel/messages";
import { formatCount, formatMetric, formatShare, listed } from "../text";
import { barsOf, keptShare, lossCurve } from "../units";

/** Up to here, ranking a layer's units takes about a second, and is done unasked. */
const [QUICK_FLOPS, QUICK_UNITS] = [1e9, 1024];
const [SHORT_REST_MS, LONG_REST_MS] = [60, 350];

/** `widths` are those that are known without asking. */
export function Widths({ path, widths, ties }: { path: string; widths: Width[]; ties: string[][] }) {
  const [{ flops }, readOnly] = [useTrait("_edits"), useReadOnly()];
  const [asked, setAsked] = useState(false);
  const ranks = !readOnly && (asked || (flops <= QUICK_FLOPS && widths.every(({ size }) => size <= QUICK_UNITS)));
  const { reply } = useLatestAnswer(ranks ? { type: "units", name: path } : null, LONG_REST_MS);
  if (readOnly) return null;
  const meanwhile = ranks ? (
    <small>{reply ? reply.error : "Ranking the units…"}</small>
  ) : (
    <Button name="Show the importance of its units" onPress={() => setAsked(true)} />
  );
  const tied = ties.filter((paths) => paths.includes(path)).flatMap((paths) => paths.filter((each) => each !== path));
  const shown = reply?.result ?? widths;
  if (shown.length === 0) return !reply?.result && <div className="regraft-units">{meanwhile}</div>;
  return shown.map((width, place) => (
    <Slider key={`${width.setting} ${width.size}`} path={path} width={width} tied={widths.length === 1 ? tied : []}>
      {place === 0 && meanwhile}
    </Slider>
  ));
}

interface Props {
  path: string;
  width: Width;
  tied: string[];
  /** Stands in the place of the bars, until there are some. */
  children: ReactNode;
}

function Slider({ path, width: { setting, size, step, shares }, tied, children }: Props) {
  const [actions, { light }] = [useActions(), useTrait("_edits")];
  const [count, setCount] = useState(size);
  const isCancelled = useRef((): boolean => false);
  const update = (count: number): GestureRequest => ({ type: "update", name: path, settings: { [setting]: count } });
  const request = count === size ? null : ({ type: "preview", gesture: update(count) } as const);
  const { reply, replies } = useLatestAnswer(request, light ? SHORT_REST_MS : LONG_REST_MS);
  const tried = replies.flatMap(([{ gesture }, { result }]) =>
    gesture.type === "update" && result ? [[Number(gesture.settings[setting]), result] as const] : [],
  );
  const curve = lossCurve(tried, size);
  const ranked = shares.length === size;
  const share = ranked && `${formatShare(keptShare(shares, count))} of the importance`;
  const across = (at: number) => `${(100 * at) / size}%`;
  return (
    <fieldset className="regraft-width" aria-label={`Width of ${setting}`}>
      <div className="regraft-units">
        {ranked ? (
          <svg viewBox={`0 0 ${size} 1`} preserveAspectRatio="none" role="img" aria-label="Importance of each unit">
            <title>The importance of each unit, in the order in which they are kept</title>
            <path d={barsOf(shares, 0, count)} />
            <path d={barsOf(shares, count, size)} data-cut />
          </svg>
        ) : (
          children
        )}
        <svg aria-hidden="true">
          {curve.map(({ count: at, loss, height }) => (
            <circle key={at} cx={across(at)} cy={`${90 - 80 * height}%`} r={at === count ? 4 : 2.5}>
              <title>{`loss ${formatMetric(loss)} at ${at}`}</title>
            </circle>
          ))}
        </svg>
      </div>
      <input
        type="range"
        aria-label={`${setting} to keep`}
        min={0}
        max={size}
        step={step}
        value={count}
        onPointerDown={() => {
          isCancelled.current = cancelOnEscape(() => setCount(count));
        }}
        onChange={({ target }) => isCancelled.current() || setCount(Math.max(step, target.valueAsNumber))}
        onKeyDown={({ key }) =>
          key === "Escape" ? setCount(size) : key === "Enter" && request && actions.edit(update(count))
        }
      />
      <div className="regraft-entry">
        <span>
          {setting} <b>{formatCount(count)}</b>{" "}
          <small>
            {request
              ? [`of ${formatCount(size)}`, share].filter(Boolean).join(", ")
              : "Drag to preview the loss with fewer"}
          </small>
        </span>
        <Button
          name="Narrow"
          aria-label={`Narrow to ${count} ${setting}`}
          onPress={request && !reply?.error ? () => actions.edit(update(count)) : null}
        />
      </div>
      {request && (
        <div className="regraft-outlook" role="status" aria-busy={!reply}>
          {reply?.result ? (
            <>
              <Scores report={reply.result} />
              <Sizes report={reply.result} />
              {tied.length > 0 && <p>Tied, and so narrowed too: {listed(tied)}</p>}
            </>
          ) : (
            <p>{reply ? (reply.error ?? "Other layers would have to change too.") : "Working it out…"}</p>
          )}
        </div>
      )}
    </fieldset>
  );
}
