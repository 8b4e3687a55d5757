/** What the notebook's own widget manager knows of the kernel. anywidget does not tell, and not every host does. */

import type { AnyModel } from "@anywidget/types";
import type { Traits } from "./messages";

export type Model = AnyModel<Traits>;
export type KernelStatus = "absent" | "unreachable" | "busy" | "idle";

interface Manager {
  get_model?: (id: string) => Promise<{ comm_live?: boolean } | undefined>;
  kernel?: { id?: string; status?: string; connectionStatus?: string } | null;
}

/** Gives a function that says how things stand. Where the host says nothing, that is "idle". */
export async function statusOf(model: Model): Promise<() => KernelStatus> {
  const manager = (model.widget_manager ?? {}) as Manager;
  const widget = await manager.get_model?.(model.get("_id")).catch(() => undefined);
  let home: string | undefined;
  return () => {
    const { kernel } = manager;
    // When a notebook is given another kernel, its widgets still count as live.
    home ??= kernel?.id;
    if (kernel?.id !== home) return "absent";
    if (widget?.comm_live === false || kernel === null || /dead|restarting/.test(kernel?.status ?? "")) return "absent";
    if (kernel?.connectionStatus && kernel.connectionStatus !== "connected") return "unreachable";
    return kernel?.status === "busy" ? "busy" : "idle";
  };
}
