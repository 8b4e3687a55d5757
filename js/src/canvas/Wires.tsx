import { memo } from "react";
import { describeSpot, type Spot, useActions } from "../editing";
import { type Direction, pathThrough } from "../graph/geometry";
import type { Route } from "../graph/layout";
import { spotOn } from "./drags";

export const Wires = memo(function Wires({ routes, direction }: { routes: Route[]; direction: Direction }) {
  const head = ({ points }: Route) => {
    const { x = 0, y = 0 } = points.at(-1) ?? {};
    return direction === "down" ? `M${x},${y}l-3.5,-6h7z` : `M${x},${y}l-6,-3.5v7z`;
  };
  return (
    <svg className="regraft-wires" aria-hidden="true">
      <path d={routes.map(({ points }) => pathThrough(points, direction)).join("")} />
      <path className="regraft-heads" d={routes.map(head).join("")} />
    </svg>
  );
});

interface Props {
  route: Route;
  /** Where the palette is about to add a layer. */
  chosen: Spot | null;
  targeted: boolean;
}

/** They are not tab stops: the keyboard has + on a layer, and the inspector's list of inputs. */
export const WireButtons = memo(function WireButtons({ route, chosen, targeted }: Props) {
  const actions = useActions();
  const spot = spotOn(route);
  if (!spot) return null;
  const [add, [wire, other]] = [`Add a layer ${describeSpot(spot)}`, route.wires];
  const cut = `Disconnect ${spot.after} from ${spot.before ?? "the output"}`;
  const open = chosen?.kind === "wire" && chosen.after === spot.after && chosen.before === spot.before;
  return (
    <div
      className="regraft-wire-buttons"
      style={{ left: route.middle.x, top: route.middle.y }}
      data-targeted={targeted || open}
    >
      <button type="button" tabIndex={-1} aria-label={add} title={add} onClick={() => actions.add(spot)}>
        +
      </button>
      {wire && !other && (
        <button
          type="button"
          tabIndex={-1}
          aria-label={cut}
          title={cut}
          onClick={() => actions.edit({ type: "unwire", source: wire.from, target: wire.before })}
        >
          ×
        </button>
      )}
    </div>
  );
});
