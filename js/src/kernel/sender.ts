/** Sending gestures from a hand that is quicker than the kernel. */

import { parentOf } from "../graph/layers";
import type { Connection } from "./connection";
import type { GestureRequest, RenameRequest } from "./messages";

type Outcome = Promise<string | null>;

/** A gesture that was made before a rename had come through, with the new name for the old. */
export function afterRename(gesture: GestureRequest, { name, to }: RenameRequest): GestureRequest {
  const parent = parentOf(name);
  const moved = (path: unknown): unknown => {
    if (Array.isArray(path)) return path.map(moved);
    if (typeof path !== "string" || !`${path}/`.startsWith(`${name}/`)) return path;
    return (parent ? `${parent}/${to}` : to) + path.slice(name.length);
  };
  const fields = Object.entries(gesture).map(([key, value]) => [key, PATHS.has(key) ? moved(value) : value]);
  return Object.fromEntries(fields);
}

const PATHS = new Set(["name", "names", "after", "before", "source", "target", "instead"]);

export class Sender {
  private last: { key: string; outcome: Outcome } | null = null;
  private renaming: { gesture: RenameRequest; outcome: Outcome } | null = null;

  constructor(private readonly connection: Pick<Connection, "ask">) {}

  /** Resolves to the kernel's refusal, if any. A gesture that is repeated while it waits is not sent again. */
  async send(gesture: GestureRequest): Outcome {
    const key = JSON.stringify(gesture);
    if (this.last?.key === key) return this.last.outcome;
    const outcome = this.deliver(gesture);
    this.last = { key, outcome };
    if (gesture.type === "rename") this.renaming = { gesture, outcome };
    await outcome;
    if (this.last?.outcome === outcome) this.last = null;
    if (this.renaming?.outcome === outcome) this.renaming = null;
    return outcome;
  }

  /** A click that ends the typing of a name still has the old one, and waits to hear which is right. */
  private async deliver(gesture: GestureRequest): Outcome {
    const { renaming } = this;
    const moved = renaming ? afterRename(gesture, renaming.gesture) : gesture;
    const renamed = JSON.stringify(moved) !== JSON.stringify(gesture) && (await renaming?.outcome) === null;
    return (await this.connection.ask(renamed ? moved : gesture)).error;
  }
}
