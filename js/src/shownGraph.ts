/** The graph that is on show, which is the draft's while there is one, and how it is folded and laid out. */

import { useMemo, useState } from "react";
import type { Direction, Point } from "./graph/geometry";
import { type Folds, itemsOf } from "./graph/groups";
import { type Graph, graphOf, type Layer, layersOf, wiresOf, withStablePlaces } from "./graph/layers";
import { clearOf, layoutOf } from "./graph/layout";
import { parsed, useTrait } from "./kernel/hooks";

/** A larger model starts folded. */
const MOST_UNFOLDED = 40;
const foldsFor = (count: number): Folds => ({ open: count <= MOST_UNFOLDED, except: new Map() });

export type ShownGraph = ReturnType<typeof useShownGraph>;

export function useShownGraph() {
  const [model, draft] = [useTrait("_model"), useTrait("_draft")];
  const base = useMemo(() => graphOf(parsed(model)), [model]);
  const graph = useMemo(() => (draft ? graphOf(parsed(draft.model)) : base), [draft, base]);
  const layers = useMemo(() => layersOf(graph), [graph]);

  const [direction, setDirection] = useState<Direction>("down");
  const [folds, setFolds] = useState(() => foldsFor(layers.size));
  // Edits do not fold a model, but one that is much larger is another model.
  const [size, setSize] = useState(layers.size);
  if (layers.size > 2 * size + MOST_UNFOLDED) {
    setSize(layers.size);
    setFolds(foldsFor(layers.size));
  }

  const [dropPoints, setDropPoints] = useState<ReadonlyMap<string, Point>>(new Map());
  // A layer has no name until the kernel has made it, so its place is noted first.
  const [dropped, setDropped] = useState<{ at: Point; among: Map<string, Layer> } | null>(null);
  const arrived = draft && dropped && graph.layers.find(({ path }) => !dropped.among.has(path));
  if (arrived) {
    setDropPoints(new Map(dropPoints).set(arrived.path, dropped.at));
    setDropped(null);
  }
  if (!draft && dropPoints.size) setDropPoints(new Map());
  const laid = useMemo(() => {
    const floating = graph === base ? new Map<string, Point | null>() : floatingIn(graph, base, dropPoints);
    const held = graph === base ? graph : withStablePlaces(graph, base, floating);
    const wires = wiresOf(graph);
    return { floating, items: itemsOf(held), wires, laidWires: held === graph ? wires : wiresOf(held) };
  }, [graph, base, dropPoints]);
  const layout = useMemo(() => {
    const floating = [...laid.floating].map(([path, at]): [Layer, Point | null] => [layers.get(path) as Layer, at]);
    return layoutOf({ ...laid, floating, folds, direction });
  }, [laid, layers, folds, direction]);

  const expectAt = (at: Point | null) => setDropped(at && { at: clearOf(layout, at), among: layers });
  return { graph, layers, items: laid.items, layout, draft, direction, setDirection, setFolds, expectAt };
}

/** The draft's new layers that were dropped somewhere, or that have no wire to place them by. */
function floatingIn(draft: Graph, base: Graph, dropPoints: ReadonlyMap<string, Point>) {
  const old = new Set(base.layers.map(({ path }) => path));
  const used = new Set([...draft.layers.flatMap(({ sources }) => sources), ...draft.outputs].map(({ path }) => path));
  const isUnplaced = ({ path, sources }: Layer) => dropPoints.has(path) || (sources.length === 0 && !used.has(path));
  const floating = draft.layers.filter((layer) => !old.has(layer.path) && isUnplaced(layer));
  return new Map(floating.map(({ path }) => [path, dropPoints.get(path) ?? null]));
}
