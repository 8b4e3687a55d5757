/** Finding things by a few typed letters. */

import { groupBy } from "../grouping";
import { counted, formatSetting } from "../text";
import type { Layer } from "./layers";

const MOST_SETS = 3;

/** Those that have every word in their name or description: the exact name first, then names that begin so. */
export function matching<Thing>(things: Iterable<Thing>, query: string, texts: (thing: Thing) => [string, string]) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const ranks: Thing[][] = [[], [], [], []];
  for (const thing of things) {
    const [name = "", about = ""] = texts(thing).map((text) => text.toLowerCase());
    if (!words.every((word) => name.includes(word) || about.includes(word))) continue;
    const named = words.every((word) => name.includes(word));
    ranks[name === words.join("") ? 0 : name.startsWith(words.join("")) ? 1 : named ? 2 : 3]?.push(thing);
  }
  return ranks.flat();
}

const activationOf = ({ settings: { values } }: Layer) =>
  values.activation == null || values.activation === "linear" ? null : formatSetting(values.activation);

export interface Finding {
  label: string;
  detail: string;
  paths: string[];
}

/** The layers that match, and the sets of them that have one type or one activation which the query names. */
export function findLayers(layers: Layer[], query: string): { sets: Finding[]; singles: Finding[] } {
  const found = matching(layers, query, (each) => [each.name, `${each.path} ${each.type} ${activationOf(each) ?? ""}`]);
  const kinds = (kindOf: (layer: Layer) => string | null, label: (kind: string) => string) => {
    const editable = layers.filter((layer) => layer.block === null && kindOf(layer) !== null);
    const named = matching(groupBy(editable, kindOf), query, ([kind]) => [kind ?? "", ""]);
    return named.map(([kind, members]) => ({
      label: label(kind ?? ""),
      detail: counted(members.length, "layer"),
      paths: members.map(({ path }) => path),
    }));
  };
  const sets = [
    ...kinds(
      ({ type }) => type,
      (type) => `Every ${type}`,
    ),
    ...kinds(activationOf, (activation) => `Every layer with ${activation}`),
  ];
  return {
    sets: sets.filter(({ paths }) => paths.length > 1).slice(0, MOST_SETS),
    singles: found.map(({ path, type }) => ({ label: path, detail: type, paths: [path] })),
  };
}
