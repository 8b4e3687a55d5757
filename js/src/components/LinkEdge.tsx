import { BaseEdge, type Edge, EdgeLabelRenderer, type EdgeProps } from "@xyflow/react";
import type { Link } from "../graph";
import { pathThrough, type Route } from "../layout";

export type CanvasEdge = Edge<{ route: Route; isOpen: boolean; onAdd: (link: Link) => void }, "link">;

export const addLabel = ({ from, to }: Link) =>
  `Add a layer ${to === null ? `after ${from}` : `between ${from} and ${to}`}`;

export function LinkEdge({ data }: EdgeProps<CanvasEdge>) {
  if (!data) return null;
  const { route, isOpen, onAdd } = data;
  return (
    <>
      <BaseEdge path={pathThrough(route.points)} interactionWidth={0} />
      <EdgeLabelRenderer>
        <button
          type="button"
          className="regraft-add nopan"
          style={{ left: route.middle.x, top: route.middle.y }}
          aria-label={addLabel(route)}
          aria-expanded={isOpen}
          title={addLabel(route)}
          onClick={() => onAdd(route)}
        >
          +
        </button>
      </EdgeLabelRenderer>
    </>
  );
}
