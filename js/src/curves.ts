/** What the chart shows of the history. */

import type { Curves } from "./protocol";

export interface Line {
  name: string;
  values: (number | null)[];
  scale: "loss" | "metric";
  validation: boolean;
  /** The same for a metric and its validation twin. */
  colour: number;
}

export function linesOf({ columns }: Curves): Line[] {
  const base = (name: string) => name.replace(/^val_/, "");
  const names = Object.keys(columns).filter((name) => name !== "learning_rate");
  const bases = [...new Set(["loss", ...names.map(base)])];
  return names
    .map((name): Line => {
      const scale = /(^|_)loss$/.test(name) ? "loss" : "metric";
      const colour = bases.indexOf(base(name));
      return { name, values: columns[name] ?? [], scale, validation: name !== base(name), colour };
    })
    .sort((one, other) => one.colour - other.colour || Number(one.validation) - Number(other.validation));
}

/** One mark halfway between two epochs, for all the edits that fell there. */
export function marksOf({ marks }: Curves): { x: number; titles: string[] }[] {
  const titles = new Map<number, string[]>();
  for (const { epochs_before: epochs, title } of marks) titles.set(epochs, [...(titles.get(epochs) ?? []), title]);
  return [...titles].map(([epochs, titles]) => ({ x: epochs + 0.5, titles }));
}
