import { useId, useMemo, useState } from "react";
import { IconButton } from "../components/Button";
import { useActions } from "../editing";
import type { Layer } from "../graph/layers";
import { findLayers } from "../graph/search";
import type { PictureMode } from "../kernel/messages";
import type { ShownGraph } from "../shownGraph";
import { formatCount } from "../text";
import type { CameraControls } from "./camera";
import { COLOURINGS, type Colouring } from "./colours";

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
  colouring: Colouring;
  onColouring: (colouring: Colouring) => void;
  onFound: (path: string) => void;
}

export function Tools({ shownGraph, camera, mode, onMode, colouring, onColouring, onFound }: Props) {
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
      <select
        aria-label="Colour by"
        title="Colour the layers by"
        value={colouring}
        onChange={(event) => onColouring(event.target.value as Colouring)}
      >
        {Object.entries(COLOURINGS).map(([value, name]) => (
          <option key={value} value={value}>
            {value === "type" ? "Colour by type" : name}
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
  const [offset, setOffset] = useState(0);
  const [open, setOpen] = useState(false);
  const found = useMemo(
    () => (open && query.trim() ? findLayers([...layers.values()], query) : null),
    [layers, query, open],
  );
  const { sets = [], singles = [] } = found ?? {};
  // The sets are above the first layer, where the arrow keys start.
  const [options, active] = [[...sets, ...singles], sets.length + offset];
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
        aria-expanded={options.length > 0}
        aria-controls={id}
        aria-activedescendant={options[active] && `${id}-${active}`}
        placeholder="Find layers"
        spellCheck={false}
        value={query}
        onChange={(event) => {
          setQuery(event.target.value);
          setOffset(0);
          setOpen(true);
        }}
        onFocus={() => setOpen(true)}
        onBlur={() => setOpen(false)}
        onKeyDown={(event) => {
          const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
          if (step && found) setOffset(Math.max(-sets.length, Math.min(singles.length - 1, offset + step)));
          else if (event.key === "Escape") setQuery("");
          else if (event.key === "Enter" && found)
            choose((event.shiftKey ? singles : options.slice(active, active + 1)).flatMap(({ paths }) => paths));
          else return;
          event.preventDefault();
        }}
      />
      {found && (
        <div className="regraft-menu">
          <div role="listbox" id={id} aria-label="Layers found" hidden={options.length === 0}>
            {options.slice(first, first + MOST_LISTED).map(({ label, detail, paths }, row) => (
              <div
                key={label}
                id={`${id}-${first + row}`}
                data-several={paths.length > 1}
                role="option"
                tabIndex={-1}
                aria-selected={first + row === active}
                onMouseDown={(event) => {
                  event.preventDefault();
                  choose(paths);
                }}
              >
                <span>{label}</span> <small>{detail}</small>
              </div>
            ))}
          </div>
          <small role="status">
            {singles.length ? `${formatCount(singles.length)} found. Shift+Enter selects all.` : "None found."}
          </small>
        </div>
      )}
    </div>
  );
}
