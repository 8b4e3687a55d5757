/** Sending gestures from a hand that is quicker than the kernel. None is held back, so they arrive in order. */

import { newPathOf } from "../graph/pending";
import type { Connection } from "./connection";
import type { GestureRequest, RenameRequest } from "./messages";

const PATHS = new Set(["name", "names", "after", "before", "source", "target", "instead"]);

/** A gesture or a spot from before a rename, with the new name for the old. */
export function afterRename<Named extends object>(named: Named, rename: RenameRequest): Named {
  const moved = (path: unknown): unknown => {
    if (Array.isArray(path)) return path.map(moved);
    if (typeof path !== "string" || !`${path}/`.startsWith(`${rename.name}/`)) return path;
    return newPathOf(rename) + path.slice(rename.name.length);
  };
  const fields = Object.entries(named).map(([key, value]) => [key, PATHS.has(key) ? moved(value) : value]);
  return Object.fromEntries(fields);
}

export class Sender {
  /** Those that are unanswered, in order. */
  private renames: RenameRequest[] = [];

  /** `shown` gives the paths of the layers on the page. */
  constructor(
    private readonly connection: Pick<Connection, "ask">,
    private readonly shown: () => string[],
  ) {}

  /** With the names that the layers will have when the kernel gets to it. */
  renamed = <Named extends object>(named: Named): Named => this.renames.reduce(afterRename, named);

  /** Resolves to the kernel's refusal, if any. */
  async send(made: GestureRequest): Promise<string | null> {
    const gesture = this.renamed(made);
    // A name that is taken will be refused, and gestures that followed it would land on the layer that has it.
    if (gesture.type === "rename" && !this.renamed({ names: this.shown() }).names.includes(newPathOf(gesture)))
      this.renames.push(gesture);
    const { error } = await this.connection.ask(gesture);
    this.renames = this.renames.filter((each) => each !== gesture);
    return error;
  }
}
