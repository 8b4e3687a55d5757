/** A layer's wires as a list: all that dragging does, for the keyboard. */

import { useId, useMemo, useState } from "react";
import { IconButton } from "../components/Button";
import { describeSpot, useActions } from "../editing";
import { type Layer, outputId, parentOf } from "../graph/layers";
import { matching } from "../graph/search";
import { useUnanswered } from "../kernel/hooks";
import type { ShownGraph } from "../shownGraph";

const MOST_SUGGESTED = 30;

export function Wiring({
  layer: { path, sources, role },
  shownGraph: { layers, graph, layout },
}: {
  layer: Layer;
  shownGraph: ShownGraph;
}) {
  const [actions, id] = [useActions(), useId()];
  const [typed, setTyped] = useState("");
  const suggested = useMemo(() => {
    const others = [...layers.keys()].filter(
      (each) => each !== path && each.startsWith(parentOf(path)) && !layers.get(each)?.block,
    );
    return matching(others, typed, (each) => [each, ""]).slice(0, MOST_SUGGESTED);
  }, [layers, path, typed]);
  const [isOutput, setOutput] = useUnanswered(
    graph.outputs.some((output) => output.path === path) || layout.shown.has(outputId(path)),
    (wanted) =>
      actions.edit(
        wanted ? { type: "output", name: path, instead: null } : { type: "unwire", source: path, target: null },
      ),
  );
  const connect = (source: string) => {
    setTyped("");
    actions.wire(source, path);
  };
  return (
    <div className="regraft-row regraft-wiring">
      {role !== "input" && <span>Input from</span>}
      {[...new Set(sources.map((source) => source.path))].map((source) => {
        const spot = { kind: "wire", after: source, before: path } as const;
        return (
          <span key={source} className="regraft-chip">
            {source}
            <IconButton name={`Insert ${describeSpot(spot)}`} icon="plus" onPress={() => actions.add(spot)} />
            <IconButton
              name={`Disconnect ${source}`}
              icon="cross"
              onPress={() => actions.edit({ type: "unwire", source, target: path })}
            />
          </span>
        );
      })}
      {role !== "input" && (
        <>
          <input
            aria-label="Connect from"
            placeholder="another layer…"
            list={id}
            value={typed}
            // A pick from the list is no keystroke, and connects at once.
            onChange={({ target: { value }, nativeEvent }) => {
              const picked = !(nativeEvent instanceof InputEvent) || nativeEvent.inputType === "insertReplacementText";
              if (picked && layers.has(value)) connect(value);
              else setTyped(value);
            }}
            onKeyDown={(event) => {
              if (event.key !== "Enter" || !typed.trim()) return;
              event.preventDefault();
              connect(typed.trim());
            }}
          />
          <datalist id={id}>
            {suggested.map((each) => (
              <option key={each} value={each} />
            ))}
          </datalist>
          <label>
            <input type="checkbox" checked={isOutput} onChange={(event) => setOutput(event.target.checked)} />
            Output of the model
          </label>
        </>
      )}
    </div>
  );
}
