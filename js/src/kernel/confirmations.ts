/** With "Ask first": the gestures that wait for an answer, in order. Only an answer takes one away. */

import type { Connection } from "./connection";
import type { GestureRequest, RenameRequest, ReportView } from "./messages";
import { afterRename } from "./sender";

export interface Preview {
  gesture: GestureRequest;
  report: ReportView | null;
  error: string | null;
}

export interface Waiting extends Preview {
  /** Sends the gesture, and resolves to whether it was done. */
  send: (gesture: GestureRequest) => Promise<boolean>;
  settle: (done: boolean | Promise<boolean>) => void;
}

/** The same for two updates of which the later is meant in the place of the earlier. */
const subjectOf = (gesture: GestureRequest) =>
  gesture.type === "update" && JSON.stringify([gesture.name, Object.keys(gesture.settings)]);

export class Confirmations {
  waiting: Waiting[] = [];
  private asked = 0;

  constructor(
    private readonly connection: Pick<Connection, "ask">,
    private readonly onChange: (waiting: Waiting[]) => void,
  ) {}

  /** Resolves to whether the gesture was done in the end. */
  add = (gesture: GestureRequest, send: Waiting["send"]) =>
    new Promise<boolean>((settle) => {
      const added = { gesture, report: null, error: null, send, settle };
      const updates = this.waiting.slice(this.waiting.findLastIndex((each) => each.gesture.type !== "update") + 1);
      const earlier = updates.find((each) => subjectOf(each.gesture) === subjectOf(gesture));
      earlier?.settle(false);
      this.set(earlier ? this.waiting.map((each) => (each === earlier ? added : each)) : [...this.waiting, added]);
      if (this.waiting[0] === added) this.preview();
    });

  /** For the first. */
  answer = (yes: boolean) => {
    const [first, ...rest] = this.waiting;
    if (!first) return;
    first.settle(yes && first.send(first.gesture));
    this.set(rest);
    this.preview();
  };

  /** Takes back the latest, and says whether there was one. */
  undo = () => {
    const last = this.waiting.at(-1);
    last?.settle(false);
    if (last) this.set(this.waiting.slice(0, -1));
    return last !== undefined;
  };

  rename(rename: RenameRequest) {
    this.set(this.waiting.map((each) => ({ ...each, gesture: afterRename(each.gesture, rename) })));
    this.preview();
  }

  /** Works the first one's preview out, on the model as it is now. One that only changes a draft needs no answer. */
  preview = async () => {
    const [first, asked] = [this.waiting[0], ++this.asked];
    if (!first) return;
    const { result: report, error } = await this.connection.ask({ type: "preview", gesture: first.gesture });
    if (asked !== this.asked || !this.waiting[0]) return;
    if (report === null && error === null) this.answer(true);
    else this.set(this.waiting.with(0, { ...first, report, error }));
  };

  private set(waiting: Waiting[]) {
    this.waiting = waiting;
    this.onChange(waiting);
  }
}
