import type { Look } from "../overlays";
import { colourFor } from "../pixels";

/** A run's line as the chart draws it. */
export function Swatch({ look: { colour, dash, badge } }: { look: Partial<Look> & { colour: number } }) {
  return (
    <svg className="regraft-swatch" viewBox="0 0 38 16" stroke={colourFor(colour)} aria-hidden="true">
      <path d="M0 8h36" strokeDasharray={dash?.join(" ")} />
      {badge && (
        <>
          <circle cx={30} cy={8} r={7} />
          <text x={30} y={11.6}>
            {badge}
          </text>
        </>
      )}
    </svg>
  );
}
