/** The scripts of mouse edits, in the browser's storage, which outlives the kernel and the page. */

import type { Model } from "./host";
import type { KeptScriptView } from "./messages";

export interface KeptScript extends KeptScriptView {
  /** That of its widget. */
  id: string;
  kernel: string;
  notebook: string;
  time: number;
  /** Whether a later editor's offer of it has been dismissed. */
  seen?: boolean;
}

const PREFIX = "regraft script ";
const MOST_KEPT = 30;

/** Where the host does not name the notebook, the page's address stands in. */
function notebookOf(model: Model): string {
  const { context, kernel } = (model.widget_manager ?? {}) as {
    context?: { path: string } | null;
    kernel?: { serverSettings?: { baseUrl: string } } | null;
  };
  // On a hub, two people's notebooks differ only by their servers.
  return context ? `${kernel?.serverSettings?.baseUrl}${context.path}` : location.pathname;
}

/** The latest first. A browser may refuse its storage, as it does in a sandboxed frame. */
function stored(): KeptScript[] {
  try {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
    const scripts: KeptScript[] = keys.map((key) => JSON.parse(localStorage.getItem(key) ?? ""));
    return scripts.sort((one, other) => other.time - one.time);
  } catch {
    return [];
  }
}

function store(script: KeptScript) {
  try {
    const others = stored().filter(({ id }) => id !== script.id);
    // Those that hold only training go first.
    others.sort((one, other) => Math.sign(other.edits) - Math.sign(one.edits));
    for (const { id } of others.slice(MOST_KEPT - 1)) localStorage.removeItem(PREFIX + id);
    localStorage.setItem(PREFIX + script.id, JSON.stringify(script));
  } catch (error) {
    console.info("The script of the mouse edits will not outlive this page.", error);
  }
}

/** Stores this editor's script whenever it changes. Returns what stops that. */
export function keepScript(model: Model): () => void {
  const keep = () => {
    const script = model.get("_script");
    const [id, kernel] = [model.get("_id"), model.get("_kernel")];
    if (script) store({ ...script, id, kernel, notebook: notebookOf(model), time: Date.now() });
  };
  model.on("change:_script", keep);
  return () => model.off("change:_script", keep);
}

/** What was stored is no older than the state in a saved notebook. */
export const ownScript = (model: Model): KeptScriptView | null =>
  stored().find(({ id }) => id === model.get("_id")) ?? model.get("_script");

/** Those of the notebook's other editors that have edits, the latest first. */
export const earlierScripts = (model: Model) =>
  stored().filter(({ id, notebook, edits }) => id !== model.get("_id") && notebook === notebookOf(model) && edits > 0);

export function markSeen(scripts: KeptScript[]) {
  for (const script of scripts) store({ ...script, seen: true });
}

export const forget = (script: KeptScript) => localStorage.removeItem(PREFIX + script.id);
