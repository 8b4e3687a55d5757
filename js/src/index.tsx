import "@xyflow/react/dist/style.css";
import "uplot/dist/uPlot.min.css";
import "./widget.css";
import { createRoot } from "react-dom/client";
import { App } from "./components/App";
import type { Model } from "./kernel";

function render({ model, el }: { model: Model; el: HTMLElement }) {
  const root = createRoot(el);
  root.render(<App model={model} />);
  return () => root.unmount();
}

export default { render };
