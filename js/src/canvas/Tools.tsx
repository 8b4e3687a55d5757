import { useId, useMemo, useState } from "react";
import { IconButton } from "../components/Button";
import { useActions } from "../editing";
import type { Layer } from "../graph/layers";
import { matching } from "../graph/search";
import type { PictureMode } from "../kernel/messages";
import type { ShownGraph } from "../shownGraph";
import { formatCount } from "../text";
import type { CameraControls } from "./camera";

const MODES: [PictureMode, string][] = [
  ["weights", "Weights"],
  ["activations", "Activations"],
  ["gradients", "Gradients"],
  ["nothing", "No pictures"],
];
const MOST_LISTED = 8;

interface Props {
  shownGraph: ShownGraph;
  camera: CameraControls;
  mode: PictureMode;
  onMode: (mode: PictureMode) => void;
  onFound: (path: string) => void;
}

export function Tools({ shownGraph, camera, mode, onMode, onFound }: Props) {
  const { layers, layout, direction, setDirection, setFolds } = shownGraph;
  const folded = layout.placed.some(({ item, open }) => item.children.length > 0 && !open);
  const foldable = folded || layout.placed.some(({ open }) => open);
  const across = direction === "down";
  return (
    <div className="regraft-tools">
      <Search layers={layers} onFound={onFound} />
      <select
        aria-label="Show on each layer"
        value={mode}
        onChange={(event) => onMode(event.target.value as PictureMode)}
      >
        {MODES.map(([value, name]) => (
          <option key={value} value={value}>
            {name}
          </option>
        ))}
      </select>
      {foldable && (
        <IconButton
          name={folded ? "Unfold all" : "Fold all"}
          icon={folded ? "unfold" : "fold"}
          onPress={() => setFolds({ open: folded, holders: folded, except: new Map() })}
        />
      )}
      <IconButton
        name={across ? "Lay out left to right" : "Lay out top to bottom"}
        icon={across ? "right" : "down"}
        onPress={() => setDirection(across ? "right" : "down")}
      />
      <IconButton name="Zoom out" icon="minus" data-repeats onPress={() => camera.zoomBy(1 / 1.3)} />
      <IconButton name="Zoom in" icon="plus" data-repeats onPress={() => camera.zoomBy(1.3)} />
      <IconButton name="Fit to view" icon="fit" onPress={camera.fit} />
    </div>
  );
}

function Search({ layers, onFound }: { layers: Map<string, Layer>; onFound: (path: string) => void }) {
  const [id, actions] = [useId(), useActions()];
  const [query, setQuery] = useState("");
  const [active, setActive] = useState(0);
  const [open, setOpen] = useState(false);
  const found = useMemo(
    () =>
      open && query.trim()
        ? matching(layers.values(), query, ({ name, path, type }) => [name, `${path} ${type}`])
        : null,
    [layers, query, open],
  );
  const first = Math.max(0, active - MOST_LISTED + 1);
  const choose = (paths: string[]) => {
    if (paths[0] === undefined) return;
    setOpen(false);
    actions.select(paths);
    onFound(paths[0]);
  };
  return (
    <div className="regraft-search">
      <input
        type="text"
        role="combobox"
        aria-label="Find a layer"
        aria-expanded={Boolean(found?.length)}
        aria-controls={id}
        aria-activedescendant={found?.[active] && `${id}-${active}`}
        placeholder="Find a layer or type"
        spellCheck={false}
        value={query}
        onChange={(event) => {
          setQuery(event.target.value);
          setActive(0);
          setOpen(true);
        }}
        onFocus={() => setOpen(true)}
        onBlur={() => setOpen(false)}
        onKeyDown={(event) => {
          const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
          if (step && found) setActive(Math.max(0, Math.min(found.length - 1, active + step)));
          else if (event.key === "Escape") setQuery("");
          else if (event.key === "Enter" && found)
            choose((event.shiftKey ? found : found.slice(active, active + 1)).map(({ path }) => path));
          else return;
          event.preventDefault();
        }}
      />
      {found && (
        <div className="regraft-menu">
          <div role="listbox" id={id} aria-label="Layers found" hidden={found.length === 0}>
            {found.slice(first, first + MOST_LISTED).map(({ path, type }, offset) => (
              <div
                key={path}
                id={`${id}-${first + offset}`}
                role="option"
                tabIndex={-1}
                aria-selected={first + offset === active}
                onMouseDown={(event) => {
                  event.preventDefault();
                  choose([path]);
                }}
              >
                <span>{path}</span> <small>{type}</small>
              </div>
            ))}
          </div>
          <small role="status">
            {found.length ? `${formatCount(found.length)} found. Shift+Enter selects all.` : "None found."}
          </small>
        </div>
      )}
    </div>
  );
}
