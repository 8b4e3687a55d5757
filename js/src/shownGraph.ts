/** The graph that is on show, which is the draft's while there is one, and how it is folded and laid out. */

import { useEffect, useMemo, useRef, useState } from "react";
import type { Direction, Point } from "./graph/geometry";
import { firstFolds, itemsOf, MOST_UNFOLDED } from "./graph/groups";
import { type Graph, graphOf, isStep, type Layer, layersOf, wiresOf, withStablePlaces } from "./graph/layers";
import { clearOf, type Layout, layoutOf } from "./graph/layout";
import { parsed, useAsk, useReadOnly, useTrait } from "./kernel/hooks";

export type ShownGraph = ReturnType<typeof useShownGraph>;

export function useShownGraph() {
  const [model, draft] = [useTrait("_model"), useTrait("_draft")];
  const view = useMemo(() => parsed(model), [model]);
  const base = useMemo(() => graphOf(view), [view]);
  const graph = useMemo(() => (draft ? graphOf(parsed(draft.model)) : base), [draft, base]);
  const layers = useMemo(() => new Map([...layersOf(graph)].filter(([, layer]) => !isStep(layer))), [graph]);
  const count = useMemo(() => [...layers.values()].filter(({ block }) => block === null).length, [layers]);

  const [direction, setDirection] = useState<Direction>("down");
  const [folds, setFolds] = useState(() => firstFolds(count, view.unfolded));
  // Edits do not fold a model, but one that is much larger is another model.
  const [size, setSize] = useState(count);
  if (count > 2 * size + MOST_UNFOLDED) {
    setSize(count);
    setFolds(firstFolds(count, view.unfolded));
  }

  const [dropPoints, setDropPoints] = useState<ReadonlyMap<string, Point>>(new Map());
  // A layer has no name until the kernel has made it, so its place is noted first.
  const [dropped, setDropped] = useState<{ at: Point; among: Map<string, Layer> }[]>([]);
  const [first, ...later] = dropped;
  const arrived = first && graph.layers.find(({ path }) => !first.among.has(path) && !dropPoints.has(path));
  if (arrived) {
    setDropPoints(new Map(dropPoints).set(arrived.path, first.at));
    setDropped(later);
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
  useWiring(layout);

  /** Returns what forgets the place. */
  function expectAt(at: Point) {
    const drop = { at: clearOf(layout, at), among: layers };
    setDropped((old) => [...old, drop]);
    return () => setDropped((old) => old.filter((each) => each !== drop));
  }
  const widths = useMemo(() => new Map(draft ? [] : view.widths), [draft, view]);
  const ties = useMemo(() => (draft ? [] : view.ties), [draft, view]);
  return { graph, layers, widths, ties, items: laid.items, layout, draft, direction, setDirection, setFolds, expectAt };
}

/** Tells the kernel which blocks are open, since it works out the wires only of those. */
function useWiring({ placed }: Layout) {
  const [ask, readOnly] = [useAsk(), useReadOnly()];
  const blocks = placed.flatMap(({ open, item: { layer } }) => (open && layer?.wiring && !layer.block ? [layer] : []));
  const names = JSON.stringify(blocks.map(({ path }) => path));
  // Another view of the editor may have named others since.
  const waits = blocks.some(({ wiring }) => wiring === "unasked");
  const told = useRef("[]");
  useEffect(() => {
    if (readOnly || (names === told.current && !waits)) return;
    told.current = names;
    ask({ type: "unfold", names: JSON.parse(names) });
  }, [ask, readOnly, names, waits]);
}

/** The draft's new layers that were dropped somewhere, or that have no wire to place them by. */
function floatingIn(draft: Graph, base: Graph, dropPoints: ReadonlyMap<string, Point>) {
  const old = new Set(base.layers.map(({ path }) => path));
  const used = new Set([...draft.layers.flatMap(({ sources }) => sources), ...draft.outputs].map(({ path }) => path));
  const isUnplaced = ({ path, sources }: Layer) => dropPoints.has(path) || (sources.length === 0 && !used.has(path));
  const floating = draft.layers.filter((layer) => !old.has(layer.path) && isUnplaced(layer));
  return new Map(floating.map(({ path }) => [path, dropPoints.get(path) ?? null]));
}
