import { type ReactNode, useState } from "react";
import { useReadOnly, useTrait } from "../kernel/hooks";
import { Code } from "../panels/Code";
import { History } from "../panels/History";
import { Inside } from "../panels/Inside";
import { Inspector } from "../panels/Inspector";
import { Palette } from "../panels/Palette";
import { Shrink } from "../panels/Shrink";
import { Timeline } from "../panels/Timeline";
import type { ShownGraph } from "../shownGraph";
import { HALF_THE_FLOPS } from "../shrinking";
import type { Tab, ViewState } from "../viewState";
import { ReportDetails } from "./Report";
import { Tabs } from "./Tabs";

const HINT =
  "Select a layer to change it, or press Delete to remove it. Press + on a wire to add one. " +
  "Drag from the dot on a layer to wire it to another.";

interface Props {
  shownGraph: ShownGraph;
  viewState: ViewState;
  tabs: Tab[];
  tab: Tab;
  onRow: (row: number) => void;
  code: Parameters<typeof Code>[0];
  results: ReactNode;
}

export function Side({ shownGraph, viewState, tabs, tab, onRow, code, results }: Props) {
  const { report } = useTrait("_edits");
  const readOnly = useReadOnly();
  const { selected, spot, called, open } = viewState;
  const layers = selected.flatMap((path) => shownGraph.layers.get(path) ?? []);
  const [layer] = layers.length === 1 ? layers : [];
  const [budget, setBudget] = useState(HALF_THE_FLOPS);
  return (
    <Tabs names={tabs} active={tab} onChoose={open}>
      {tab === "Add" && (
        <Palette
          key={called ? viewState.calls : 0}
          spot={spot}
          called={called}
          shownGraph={shownGraph}
          onDone={() => open("Layer")}
        />
      )}
      {tab === "Layer" && layers.length > 0 && <Inspector layers={layers} shownGraph={shownGraph} />}
      {tab === "Layer" && layers.length === 0 && (
        <p className="regraft-section">{readOnly ? "Select a layer to see its settings." : HINT}</p>
      )}
      {tab === "Inside" &&
        (layer ? (
          <Inside layer={layer} onRow={onRow} />
        ) : (
          <p className="regraft-section">Select one layer to see its weights, activations and gradient.</p>
        ))}
      {tab === "Shrink" && (
        <Shrink budget={budget} onBudget={setBudget} selected={selected} confirms={viewState.confirms} />
      )}
      {(tab === "Layer" || tab === "Shrink") && report && <ReportDetails report={report} />}
      {tab === "Results" && results}
      {tab === "History" && <History />}
      {tab === "Timeline" && <Timeline epochs={viewState.epochs.count} />}
      {tab === "Code" && <Code {...code} />}
    </Tabs>
  );
}
