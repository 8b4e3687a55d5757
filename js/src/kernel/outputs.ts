/** The notebook's outputs that show widgets, in hosts that are built from JupyterLab's parts. Others do not tell. */

import type { Model } from "./host";

const VIEW = "application/vnd.jupyter.widget-view+json";
/** Longer than the widget manager sleeps between two looks for a model. */
const SETTLE_MS = 200;
/** A cell that is moved loses its view, and gets another. */
const MOVE_MS = 1000;
const REPLACED = "The editor that was saved here has been replaced, and is closed.";

interface Output {
  output_type: string;
  data?: { [VIEW]?: { model_id: string }; "text/plain"?: string };
  metadata?: object;
}

interface Outputs {
  toJSON: () => Output[];
  fromJSON: (outputs: Output[]) => void;
}

interface Widget {
  views: Record<string, Promise<{ options: { parent?: unknown } }>>;
}

interface Manager {
  context?: { isDisposed: boolean; model: { dirty: boolean; cells: Iterable<{ outputs?: Outputs }> } } | null;
  restoredStatus: boolean;
  restored: Record<"connect" | "disconnect", (listener: () => void) => void>;
  has_model: (id: string) => boolean;
  get_model: (id: string) => Promise<Widget>;
}

const managerOf = (model: Model) => (model.widget_manager ?? {}) as unknown as Manager;
const notebookOf = ({ context }: Manager) => (context && !context.isDisposed ? context.model : null);
const outputsOf = (manager: Manager) => [...(notebookOf(manager)?.cells ?? [])].flatMap((cell) => cell.outputs ?? []);
const idOf = (output: Output) => output.data?.[VIEW]?.model_id ?? "";
const shownIds = (manager: Manager) => outputsOf(manager).flatMap((outputs) => outputs.toJSON().map(idOf));

/**
 * Draws what the widget manager has given up on, once it has restored the widgets. Returns what stops that.
 *
 * An output looks for its model for two seconds, and sleeps between looks. If the model comes later, the output is
 * drawn then. But if it comes during the last sleep, which on a busy page is long, it says "model not found" for good.
 */
export function mendOutputs(model: Model): () => void {
  const manager = managerOf(model);
  if (!notebookOf(manager)) return () => {};
  let timer: number | undefined;
  const soon = () => {
    clearTimeout(timer);
    if (manager.restoredStatus) timer = setTimeout(() => mend(manager, model.get("_successors")), SETTLE_MS);
  };
  soon();
  manager.restored.connect(soon);
  model.on("change:_successors", soon);
  return () => {
    clearTimeout(timer);
    manager.restored.disconnect(soon);
    model.off("change:_successors", soon);
  };
}

async function mend(manager: Manager, successors: Record<string, string | null>) {
  const [ids, undrawn] = [shownIds(manager), new Set<string>()];
  for (const id of new Set(ids.filter((id) => manager.has_model(id)))) {
    const views = await Promise.all(Object.values((await manager.get_model(id)).views ?? {}));
    const drawn = views.filter((view) => !view.options.parent);
    if (drawn.length < ids.filter((each) => each === id).length) undrawn.add(id);
  }
  const mended = (output: Output): Output[] => {
    const successor = successors[idOf(output)];
    if (successor === undefined) return [output];
    const shown = (data: Output["data"]) => ({ output_type: "display_data", data, metadata: {} });
    if (!successor || !manager.has_model(successor) || ids.includes(successor))
      return [shown({ "text/plain": REPLACED })];
    const view = { ...output.data?.[VIEW], model_id: successor };
    return [
      shown({ "text/plain": `${REPLACED} This is the one that its cell has made since.` }),
      shown({ [VIEW]: view }),
    ];
  };
  const notebook = notebookOf(manager);
  const dirty = notebook?.dirty ?? false;
  for (const outputs of outputsOf(manager)) {
    // A copy, since a view that is taken away blanks the id in its output.
    const present = outputs.toJSON();
    if (present.map(idOf).some((id) => undrawn.has(id) || id in successors))
      outputs.fromJSON(structuredClone(present).flatMap(mended));
  }
  if (notebook) notebook.dirty = dirty;
}

/** For when a view has ended. Calls `report` if it was the last, unless that is because the notebook was closed. */
export function reportIfLeft(model: Model, report: () => void) {
  const [manager, id] = [managerOf(model), model.get("_id")];
  if (!notebookOf(manager)) return;
  setTimeout(async () => {
    if (!notebookOf(manager) || !manager.has_model(id) || shownIds(manager).includes(id)) return;
    if (Object.keys((await manager.get_model(id)).views ?? {}).length === 0) report();
  }, MOVE_MS);
}
