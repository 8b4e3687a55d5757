import { Controls, ReactFlow, type ReactFlowInstance } from "@xyflow/react";
import { useEffect, useMemo, useRef, useState } from "react";
import type { Fate, Graph, Link } from "../graph";
import { framing, LAYER, layerId, layOut, OUTPUT, targetId } from "../layout";
import { useSize } from "../size";
import { type CanvasNode, LayerNode, OutputNode } from "./LayerNode";
import { type CanvasEdge, LinkEdge } from "./LinkEdge";

const nodeTypes = { layer: LayerNode, result: OutputNode };
const edgeTypes = { link: LinkEdge };

interface Props {
  graph: Graph;
  fates: Map<string, Fate>;
  selected: string[];
  adding: Link | undefined;
  onSelect: (names: string[]) => void;
  onAdd: (link: Link) => void;
}

export function Canvas({ graph, fates, selected, adding, onSelect, onAdd }: Props) {
  const frame = useRef<HTMLDivElement>(null);
  const size = useSize(frame);
  const layout = useMemo(() => layOut(graph), [graph]);

  const nodes = useMemo((): CanvasNode[] => {
    const placed = (id: string) => ({ id, position: layout.corners.get(id) ?? { x: 0, y: 0 } });
    const layers = graph.layers.map((layer): CanvasNode => {
      const isSelected = selected.includes(layer.name);
      const toggled = isSelected ? selected.filter((name) => name !== layer.name) : [...selected, layer.name];
      const onPick = (extend: boolean) => onSelect(extend ? toggled : [layer.name]);
      const data = { layer, fate: fates.get(layer.name), isSelected, onPick };
      return { ...placed(layerId(layer.name)), ...LAYER, measured: LAYER, type: "layer", data };
    });
    const outputs = graph.links
      .filter(({ to }) => to === null)
      .map(
        (link): CanvasNode => ({ ...placed(targetId(link)), ...OUTPUT, measured: OUTPUT, type: "result", data: {} }),
      );
    return [...layers, ...outputs];
  }, [graph, layout, fates, selected, onSelect]);

  const edges = useMemo(
    () =>
      layout.routes.map((route): CanvasEdge => {
        const [source, target] = [layerId(route.from), targetId(route)];
        const isOpen = route.from === adding?.from && route.to === adding.to;
        return { id: `${source}/${target}`, source, target, type: "link", data: { route, isOpen, onAdd } };
      }),
    [layout, adding, onAdd],
  );

  // The view follows the graph until someone moves it.
  const [flow, setFlow] = useState<ReactFlowInstance<CanvasNode, CanvasEdge>>();
  const moved = useRef(false);
  const takeOver = () => {
    moved.current = true;
  };
  useEffect(() => {
    if (flow && size && !moved.current) flow.setViewport(framing(layout, size));
  }, [flow, size, layout]);

  return (
    <div className="regraft-canvas" ref={frame}>
      {size && (
        <ReactFlow
          nodes={nodes}
          edges={edges}
          nodeTypes={nodeTypes}
          edgeTypes={edgeTypes}
          onInit={setFlow}
          onMove={(event) => event && takeOver()}
          onPaneClick={() => onSelect([])}
          minZoom={0.02}
          nodesDraggable={false}
          nodesConnectable={false}
          nodesFocusable={false}
          edgesFocusable={false}
          elementsSelectable={false}
          // React Flow listens for these keys on the whole document, where they belong to the notebook.
          deleteKeyCode={null}
          selectionKeyCode={null}
          multiSelectionKeyCode={null}
          panActivationKeyCode={null}
          zoomActivationKeyCode={null}
          disableKeyboardA11y
          zoomOnScroll={false}
          zoomOnDoubleClick={false}
          preventScrolling={false}
        >
          <Controls showInteractive={false} onZoomIn={takeOver} onZoomOut={takeOver} />
        </ReactFlow>
      )}
    </div>
  );
}
