/** Sending gestures from a hand that is quicker than the kernel. */

import { parentOf } from "../graph/read";
import type { Line } from "./line";
import type { Gesture } from "./protocol";

type Outcome = Promise<string | null>;

export class Sender {
  private last: { key: string; outcome: Outcome } | null = null;
  private renaming: { from: string; to: string; outcome: Outcome } | null = null;

  constructor(private readonly line: Pick<Line, "ask">) {}

  /** Resolves to the kernel's refusal, if any. The second half of a double click is not sent. */
  async send(gesture: Gesture): Outcome {
    const key = JSON.stringify(gesture);
    if (this.last?.key === key) return this.last.outcome;
    const outcome = this.deliver(gesture);
    this.last = { key, outcome };
    if (gesture.type === "rename") {
      const parent = parentOf(gesture.name);
      this.renaming = { from: gesture.name, to: parent ? `${parent}/${gesture.to}` : gesture.to, outcome };
    }
    await outcome;
    if (this.last?.outcome === outcome) this.last = null;
    if (this.renaming?.outcome === outcome) this.renaming = null;
    return outcome;
  }

  /** A click that ends the typing of a name still has the old one, and waits to hear which is right. */
  private async deliver(gesture: Gesture): Outcome {
    const { renaming } = this;
    const named = "names" in gesture ? gesture.names : "name" in gesture ? [gesture.name] : [];
    if (!renaming || !named.includes(renaming.from) || (await renaming.outcome) !== null) {
      return (await this.line.ask(gesture)).error;
    }
    const names = named.map((name) => (name === renaming.from ? renaming.to : name));
    return (await this.line.ask({ ...gesture, ...("names" in gesture ? { names } : { name: names[0] }) } as Gesture))
      .error;
  }
}
