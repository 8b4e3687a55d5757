import "uplot/dist/uPlot.min.css";
import "./styles/base.css";
import "./styles/bars.css";
import "./styles/canvas.css";
import "./styles/nodes.css";
import "./styles/panels.css";
import "./styles/plots.css";
import "./styles/versions.css";
import { createRoot } from "react-dom/client";
import { App } from "./components/App";
import { KernelContext } from "./kernel/hooks";
import { type Model, presenceOf } from "./kernel/host";
import { Line } from "./kernel/line";

function render({ model, el }: { model: Model; el: HTMLElement }) {
  const [root, line] = [createRoot(el), new Line(model)];
  const stop = line.listen();
  presenceOf(model).then((presence) => {
    line.presence = presence;
    line.tick();
  });
  // In an HBox, a widget would otherwise shrink to nothing.
  el.classList.add("regraft-host");
  root.render(
    <KernelContext value={{ model, line, known: new Map() }}>
      <App />
    </KernelContext>,
  );
  return () => {
    root.unmount();
    stop();
  };
}

export default { render };
