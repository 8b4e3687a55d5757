/** The colour of each layer: by its type, by what it costs or is worth, or by the layers that it is tied to. */

import type { Item } from "../graph/groups";
import { type Layer, parentOf } from "../graph/layers";
import type { ProfileView } from "../kernel/messages";
import { colourFor } from "../pixels";
import { formatLarge, formatShort } from "../text";

export const COLOURINGS = {
  type: "Type",
  params: "Parameters",
  flops: "FLOPs",
  milliseconds: "Time",
  importance: "Importance",
  ties: "Tied widths",
} as const;
export type Colouring = keyof typeof COLOURINGS;
type Measure = Exclude<Colouring, "type" | "ties">;

export const needsProfile = (by: Colouring) => by === "milliseconds" || by === "importance";

/** `tint` is how strongly the colour fills the layer, from 0 to 1. `text` says in words what the colour does. */
export interface Paint {
  colour: string;
  tint: number;
  text: string | null;
}

/** `scale` has the texts for the weakest and the strongest colour. */
export interface Painter {
  paint: (item: Item) => Paint;
  scale: [string, string] | null;
}

const GREY = "#7d8590";
const PLAIN: Paint = { colour: "var(--rg-line)", tint: 0, text: "" };
const KINDS: [RegExp, string][] = [
  [/^InputLayer$/, GREY],
  [/LSTM|GRU|RNN|Bidirectional/, "#0f9d9d"],
  [/Attention/, "#b44fc4"],
  [/Conv/, "#5a5fe0"],
  [/Dense|Embedding/, "#1a82e2"],
  [/Norm/, "#1e9e5a"],
  [/Pool/, "#3f9bb5"],
  [/Activation|ReLU|Relu|ELU|Softmax/, "#d6455d"],
  [/Dropout|Noise|Random/, "#c79100"],
  [/^(Add|Subtract|Multiply|Average|Maximum|Minimum|Concatenate|Dot)$/, "#e8710a"],
];

function byType({ layer, kind }: Item): Paint {
  const ofLayer = KINDS.find(([pattern]) => pattern.test(layer?.type ?? ""))?.[1] ?? "#9a8570";
  const colour = kind === "output" || kind === "step" ? GREY : kind === "layer" ? ofLayer : "#8a6fd1";
  return { colour, tint: 0, text: null };
}

const TEXTS: Record<Measure, (value: number) => string> = {
  params: (value) => `${formatLarge(value)} params`,
  flops: (value) => `${formatLarge(value)} FLOPs`,
  milliseconds: (value) => `${formatShort(value)} ms`,
  importance: (value) => `loss ${value < 0 ? "−" : "+"}${formatShort(Math.abs(value))}`,
};

/** A group costs what its layers do together, and matters as much as the one that matters most. */
function measureOf({ members }: Item, by: Measure, profile: ProfileView | null): number | null {
  const known = (layer: Layer): number[] => {
    if (by === "params" || by === "flops") return layer[by] === null ? [] : [layer[by]];
    if (profile && Object.hasOwn(profile[by], layer.path)) return [profile[by][layer.path] as number];
    return layer.inner?.layers.flatMap(known) ?? [];
  };
  const values = members.flatMap(known);
  if (values.length === 0) return null;
  return by === "importance" ? Math.max(...values) : values.reduce((sum, value) => sum + value, 0);
}

/** The strongest colour is for the largest among the `solid` items, which are those that are not unfolded. */
function byMeasure(by: Measure, solid: Item[], profile: ProfileView | null): Painter {
  const values = solid.flatMap((item) => measureOf(item, by, profile) ?? []);
  const most = Math.max(0, ...values);
  const paint = (item: Item): Paint => {
    const value = measureOf(item, by, profile);
    if (value === null) return PLAIN;
    const tint = Math.round(20 * Math.min(1, Math.max(0, value / (most || 1)))) / 20;
    const colour = `color-mix(in srgb, var(--rg-heat) ${Math.round(100 * tint)}%, var(--rg-line))`;
    return { colour, tint, text: value === 0 && by !== "importance" ? "" : TEXTS[by](value) };
  };
  return { paint, scale: values.length ? ["0", TEXTS[by](most)] : null };
}

/** The eighth of the chart's colours is followed by a grey, which would look like no tie. */
export const tieColour = (place: number) => colourFor(place % 8);

/** A, B and so on, and after Z comes AA, as in a profile. */
export const tieName = (place: number): string =>
  (place < 26 ? "" : tieName(Math.floor(place / 26) - 1)) + String.fromCharCode(65 + (place % 26));

function byTies(ties: string[][]): Painter {
  const places = new Map<string, number[]>();
  for (const [place, paths] of ties.entries()) {
    for (const path of paths) {
      for (let each = path; each; each = parentOf(each)) places.set(each, [...(places.get(each) ?? []), place]);
    }
  }
  const paint = ({ members }: Item): Paint => {
    const found = [...new Set(members.flatMap(({ path }) => places.get(path) ?? []))].sort((one, other) => one - other);
    if (found[0] === undefined) return PLAIN;
    const text = found.length > 3 ? `${found.length} ties` : `tie ${found.map(tieName).join(", ")}`;
    return { colour: found.length === 1 ? tieColour(found[0]) : GREY, tint: 0.5, text };
  };
  return { paint, scale: null };
}

export function painterOf(by: Colouring, solid: Item[], profile: ProfileView | null, ties: string[][]): Painter {
  if (by === "type") return { paint: byType, scale: null };
  return by === "ties" ? byTies(ties) : byMeasure(by, solid, profile);
}
