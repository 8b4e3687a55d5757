import { Handle, type Node, type NodeProps, Position } from "@xyflow/react";
import type { Fate, Layer } from "../graph";
import { formatCount, formatShape } from "../text";

type LayerData = { layer: Layer; fate: Fate | undefined; isSelected: boolean; onPick: (extend: boolean) => void };
type OutputData = Record<string, never>;
export type CanvasNode = Node<LayerData, "layer"> | Node<OutputData, "result">;

export function LayerNode({ data: { layer, fate, isSelected, onPick } }: NodeProps<Node<LayerData, "layer">>) {
  const shapes = layer.shapes.map(formatShape).join(" ");
  return (
    <>
      <Handle type="target" position={Position.Top} isConnectable={false} />
      <button
        type="button"
        className="regraft-layer nopan"
        data-layer={layer.name}
        data-weights={layer.params > 0}
        aria-pressed={isSelected}
        title={`${layer.name}: ${layer.type} ${shapes}`}
        onClick={(event) => {
          event.currentTarget.focus({ preventScroll: true }); // Safari does not focus a button on a click.
          onPick(event.shiftKey || event.ctrlKey || event.metaKey);
        }}
      >
        <span>
          <strong>{layer.name}</strong>
          {layer.settings.trainable === false && <em data-tag="frozen">frozen</em>}
          {fate && <em data-tag={fate}>{fate}</em>}
          <small>{layer.type}</small>
        </span>
        <span>
          <span>{shapes}</span>
          <small>{formatCount(layer.params)} params</small>
        </span>
      </button>
      <Handle type="source" position={Position.Bottom} isConnectable={false} />
    </>
  );
}

export function OutputNode() {
  return (
    <div className="regraft-output">
      <Handle type="target" position={Position.Top} isConnectable={false} />
      output
    </div>
  );
}
