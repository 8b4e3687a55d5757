/** What can be folded: nested models, layers that hold sublayers, blocks that fork and join, and runs of the same thing. */

import { type Graph, isInput, isStep, type Layer, parentOf } from "./layers";
import { cutsOf, type Pair, sorted } from "./order";

export interface Item {
  id: string;
  /** A holder is a layer with sublayers, and a step is an input or operation between those. */
  kind: "layer" | "holder" | "step" | "model" | "block" | "run" | "output";
  /** The layer or nested model that it is. */
  layer: Layer | null;
  /** The layers that it stands for, all in one model, in order. */
  members: Layer[];
  children: Item[];
  label: string;
  repeats: number;
}

/** A longer link, as in a U-Net, does not make one block of all that it passes. */
const LONGEST_SKIP = 64;
const LONGEST_PERIOD = 12;

export function itemsOf(graph: Graph): Item[] {
  const index = new Map(graph.layers.map(({ path }, place) => [path, place]));
  const pairs = graph.layers.flatMap(({ sources }, to) => sources.map(({ path }): Pair => [index.get(path) ?? to, to]));
  const { nodes: layers, links } = sorted(graph.layers, pairs);
  if (graph.is_fixed) return layers.map(single);
  const short = links.filter(([from, to]) => to - from <= LONGEST_SKIP);

  const stretches: Layer[][] = [];
  let start = 0;
  for (const cut of [...cutsOf(layers.length, short), layers.length - 1]) {
    const [stretch, last] = [layers.slice(start, cut + 1), stretches.at(-1)];
    const closes = stretch.length === 1 && isActivation(stretch[0]) && last && last.length > 1;
    if (closes && !isActivation(last.at(-1))) last.push(...stretch);
    else if (stretch.length) stretches.push(stretch);
    start = cut + 1;
  }
  const isBlock = (stretch: Layer[]) => stretch.length >= 3 && stretch.length <= LONGEST_SKIP && !stretch.some(isInput);
  // Once any block repeats, all are blocks, so that one does not come apart when it is edited.
  const signatures = stretches.filter(isBlock).map(signatureOf);
  const blocky = new Set(signatures).size < signatures.length;
  return withRuns(
    stretches.flatMap((stretch) =>
      blocky && isBlock(stretch) ? [group("block", stretch.map(single))] : stretch.map(single),
    ),
  );
}

export function single(layer: Layer): Item {
  const { path: id, inner, wiring } = layer;
  if (isStep(layer)) return { id, kind: "step", layer: null, members: [], children: [], label: layer.type, repeats: 1 };
  const children = inner ? itemsOf(inner) : [];
  const kind = !inner ? "layer" : wiring ? "holder" : "model";
  return { id, kind, layer, members: [layer], children, label: layer.name, repeats: 1 };
}

const isActivation = (layer?: Layer) => /^(Activation|ReLU|LeakyReLU|ELU)$/.test(layer?.type ?? "");

const signatureOf = (layers: Layer[]) =>
  layers
    .map(({ type }) => type)
    .sort()
    .join();

function group(kind: "block" | "run", children: Item[], repeats = 1): Item {
  const members = children.flatMap((child) => child.members);
  const names = members.map(({ name }) => name);
  const [first = "", last = ""] = [names[0], names.at(-1)];
  let shared = first.length;
  for (const name of names) while (!name.startsWith(first.slice(0, shared))) shared--;
  const stem = first.slice(0, shared).replace(/[_.-]+\w?$/, "");
  const label = stem.length >= 3 ? stem : `${first} … ${last}`;
  return { id: `/${kind}/${members[0]?.path}`, kind, layer: null, members, children, label, repeats };
}

function withRuns(items: Item[]): Item[] {
  // Blocks are alike if they work at one resolution. That finds a network's stages, and outlasts an edit in a block.
  const signatures = items.map(({ members, layer }) =>
    layer ? (isInput(layer) ? layer.path : layer.type) : `/${members.at(-1)?.extent}`,
  );
  const result: Item[] = [];
  for (let start = 0; start < items.length; ) {
    let best = { length: 1, repeats: 1 };
    for (let period = 1; period <= LONGEST_PERIOD; period++) {
      let end = start + period;
      while (end < items.length && signatures[end] === signatures[end - period]) end++;
      const repeats = Math.floor((end - start) / period);
      // A few plain layers in a row are easier to read as they are.
      const folded = items.slice(start, start + period).some(({ kind }) => kind !== "layer" && kind !== "holder");
      const worthwhile = repeats >= 2 && (folded || repeats * period >= 12);
      if (worthwhile && repeats * period > best.length) best = { length: repeats * period, repeats };
    }
    const taken = items.slice(start, start + best.length);
    result.push(...(best.repeats > 1 ? [group("run", taken, best.repeats)] : taken));
    start += best.length;
  }
  return result;
}

/** What is unfolded. It is noted layer by layer, so it outlasts the edits that split, join or rename a group. */
export interface Folds {
  open: boolean;
  /** The same for layers that hold sublayers, which start folded in any model. */
  holders: boolean;
  except: ReadonlyMap<string, boolean>;
}

const keyOf = ({ kind }: Pick<Item, "kind">, { path }: Pick<Layer, "path">) => `${kind} ${path}`;

/** A larger model starts folded. */
export const MOST_UNFOLDED = 40;

/** For a model of that many layers, apart from sublayers. Those at `unfolded` are open in any case. */
export function firstFolds(count: number, unfolded: string[]): Folds {
  const keys = unfolded.flatMap((path) => [keyOf({ kind: "model" }, { path }), keyOf({ kind: "holder" }, { path })]);
  const except = new Map(keys.map((key) => [key, true]));
  return { open: count <= MOST_UNFOLDED, holders: false, except };
}

export function isOpen(item: Item, { open, holders, except }: Folds): boolean {
  if (item.children.length === 0) return false;
  const noted = item.members.find((layer) => except.has(keyOf(item, layer)));
  return noted ? Boolean(except.get(keyOf(item, noted))) : item.kind === "holder" ? holders : open;
}

export function withOpen(folds: Folds, items: Item[], open: boolean): Folds {
  const except = new Map(folds.except);
  for (const item of items) for (const layer of item.members) except.set(keyOf(item, layer), open);
  return { ...folds, except };
}

/** The groups that hold a layer, outermost first. */
export function groupsAround(items: Item[], path: string): Item[] {
  const around = new Set([path]);
  for (let parent = parentOf(path); parent; parent = parentOf(parent)) around.add(parent);
  const item = items.find(({ members }) => members.some((layer) => around.has(layer.path)));
  return item && item.id !== path ? [item, ...groupsAround(item.children, path)] : [];
}
