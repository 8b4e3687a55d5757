import "uplot/dist/uPlot.min.css";
import "./styles/base.css";
import "./styles/bars.css";
import "./styles/canvas.css";
import "./styles/nodes.css";
import "./styles/panels.css";
import "./styles/plots.css";
import "./styles/versions.css";
import "./styles/widths.css";
import "./styles/narrow.css";
import { createRoot } from "react-dom/client";
import { App } from "./components/App";
import { Connection } from "./kernel/connection";
import { KernelContext } from "./kernel/hooks";
import { type Model, statusOf } from "./kernel/host";
import { keepScript } from "./kernel/keptScripts";
import { mendOutputs, reportIfLeft } from "./kernel/outputs";

/** Once for each widget, whether or not it gets a view. */
function initialize({ model }: { model: Model }) {
  const stops = [mendOutputs(model), keepScript(model)];
  return () => {
    for (const stop of stops) stop();
  };
}

function render({ model, el }: { model: Model; el: HTMLElement }) {
  const [root, connection] = [createRoot(el), new Connection(model)];
  const stop = connection.listen();
  statusOf(model).then((status) => {
    connection.status = status;
    connection.tick();
  });
  // In an HBox, a widget would otherwise shrink to nothing.
  el.classList.add("regraft-host");
  root.render(
    <KernelContext value={{ model, connection, known: new Map() }}>
      <App />
    </KernelContext>,
  );
  return () => {
    root.unmount();
    stop();
    reportIfLeft(model, () => connection.ask({ type: "left" }));
  };
}

export default { initialize, render };
