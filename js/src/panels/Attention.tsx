/** One attention layer: a small map of each head, and the chosen head with its tokens. */

import { type CSSProperties, useState } from "react";
import { PictureView } from "../components/PictureView";
import type { AttentionView } from "../kernel/messages";
import { Scale } from "./Plots";
import { visible } from "./Text";

/** `within` is the path of the selected layer. */
export function Attention({
  view: { path, heads, queries, keys, note },
  within,
}: {
  view: AttentionView;
  within: string;
}) {
  const [wanted, setWanted] = useState(0);
  const number = Math.min(wanted, heads.length - 1);
  const [head, name] = [heads[number], path.slice(within.length + 1)];
  return (
    <figure className="regraft-attention" aria-label={`Attention of ${path}`}>
      <figcaption>
        <b>attention</b> {name} <small>{note}</small>
      </figcaption>
      <div className="regraft-head-maps" hidden={heads.length < 2}>
        {[...heads.entries()].map(([each, picture]) => (
          <button key={each} type="button" aria-pressed={each === number} onClick={() => setWanted(each)}>
            <PictureView picture={picture} />
            <small>{picture.caption}</small>
          </button>
        ))}
      </div>
      {head && (
        <div className="regraft-map" style={{ "--rg-across": head.width, "--rg-down": head.height } as CSSProperties}>
          <div>
            <Labels tokens={keys} axis="keys" />
            <Labels tokens={queries} axis="queries" />
            <PictureView picture={head} label={`Map of ${head.caption}`} />
          </div>
          <Scale picture={head} />
        </div>
      )}
    </figure>
  );
}

function Labels({ tokens, axis }: { tokens: string[] | null; axis: "queries" | "keys" }) {
  if (!tokens) return null;
  const shown = tokens.map((token) => visible(token.trim() ? token.replace(/^ /, "") : token));
  return (
    <ol aria-label={`Tokens of the ${axis}`} data-axis={axis} data-words={shown.some((token) => [...token].length > 1)}>
      {[...shown.entries()].map(([at, token]) => (
        <li key={at} title={token}>
          {token}
        </li>
      ))}
    </ol>
  );
}
