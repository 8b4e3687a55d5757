import { type KeyboardEvent, type MouseEvent, type ReactNode, useEffect, useMemo, useRef, useState } from "react";
import { type Spot, useActions } from "../editing";
import { type Fate, together } from "../graph/fates";
import { type Box, boundsOf, contains, grown, overlap, pathThrough } from "../graph/geometry";
import { type Item, withOpen } from "../graph/groups";
import { isInput, parentOf } from "../graph/layers";
import { neighbourOf } from "../graph/neighbours";
import { LAYER } from "../graph/scene";
import { useReadOnly, useSight, useStale, useTrait } from "../kernel/hooks";
import type { PictureMode, TroubleView } from "../kernel/messages";
import { useSize } from "../size";
import type { Stage } from "../stage";
import { useCamera } from "./camera";
import { useDrags } from "./drags";
import { Node, type NodeEvents } from "./Node";
import { Minimap, Overview } from "./Overview";
import { Tools } from "./Tools";
import { WireButtons, Wires } from "./Wires";
import { useWanted } from "./wanted";

/** A graph of up to this many nodes is drawn whole. Of a larger one, only what is near the view. */
const MOST_UNCULLED = 80;
/** With more than this near the view, text could not be read anyway. */
const MOST_DRAWN = 220;

interface Props {
  stage: Stage;
  fates: Map<string, Fate | undefined>;
  selected: string[];
  spot: Spot | null;
  mode: PictureMode;
  onMode: (mode: PictureMode) => void;
  /** Hears which layers are on screen. */
  onSeen: (paths: string[]) => void;
  children: ReactNode;
}

export function Canvas({ stage, fates, selected, spot, mode, onMode, onSeen, children }: Props) {
  const { scene, draft } = stage;
  const [pane, world] = [useRef<HTMLDivElement>(null), useRef<HTMLDivElement>(null)];
  const [actions, editable, pictures] = [useActions(), !useReadOnly(), useTrait("_pictures")];
  const activations = useSight("activations");
  const stale = useStale(mode === "activations" ? activations : pictures);
  const thumbnails = mode === "activations" ? activations.layers : mode === "weights" ? pictures.weights : undefined;
  const size = useSize(pane);
  const { drawn, controls: camera } = useCamera(pane, world, scene, size);
  const { drag, dropOn, handlers } = useDrags(scene, camera);

  const near = useMemo(() => {
    const keeps = (box: Box) => Boolean(drawn && (scene.placed.length <= MOST_UNCULLED || overlap(drawn.box, box)));
    return { placed: scene.placed.filter(keeps), routes: scene.routes.filter(({ bounds }) => keeps(bounds)) };
  }, [scene, drawn]);
  const far = near.placed.length > MOST_DRAWN || (drawn !== null && drawn.k < 0.2);

  useEffect(() => {
    let timer: ReturnType<typeof setTimeout>;
    const tell = () => {
      const seen = camera.seen();
      const layers = far
        ? []
        : near.placed.filter((placed) => placed.item.layer && !placed.open && overlap(seen, placed));
      onSeen(layers.map(({ item }) => item.id));
    };
    tell();
    const stop = camera.onMove(() => {
      clearTimeout(timer);
      timer = setTimeout(tell, 100);
    });
    return () => {
      clearTimeout(timer);
      stop();
    };
  }, [camera, near, far, onSeen]);

  const [current, setCurrent] = useState<string | null>(null);
  const wanted = useWanted(stage, selected, pane, (placed, focus) => {
    // In a draft, its trouble is written below it.
    camera.reveal({ ...placed, ...LAYER, height: LAYER.height + (draft ? 36 : 0) });
    if (focus) setCurrent(placed.item.id);
  });

  const chosen = useMemo(() => new Set(selected), [selected]);
  const latest = useRef(chosen);
  latest.current = chosen;
  const { setFolds } = stage;
  const events = useMemo(
    (): NodeEvents => ({
      pick({ id, members }, extend, byPointer) {
        const [paths, old] = [members.map(({ path }) => path), latest.current];
        const toggled = paths.every((path) => old.has(path))
          ? [...old].filter((path) => !paths.includes(path))
          : [...new Set([...old, ...paths])];
        setCurrent(id);
        // Delete is then about those that are left, and not the one that was clicked away.
        if (extend && byPointer && toggled.length < old.size) pane.current?.focus({ preventScroll: true });
        wanted.ignore(extend ? toggled : paths);
        actions.select(extend ? toggled : paths);
      },
      fold(item, open) {
        setCurrent(item.id);
        setFolds((folds) => withOpen(folds, [item], open));
      },
      makeOutput: (name) => actions.edit({ type: "output", name, instead: null }),
    }),
    [actions, setFolds, wanted, pane],
  );

  const troubles = useMemo(() => {
    const found = new Map<string, TroubleView>();
    for (const [path, trouble] of Object.entries(draft?.troubles ?? {})) {
      for (let each = path; each; each = parentOf(each)) found.set(each, trouble);
    }
    return found;
  }, [draft]);

  function onKeyDown(event: KeyboardEvent) {
    const from = scene.shown.get((event.target as HTMLElement).dataset.item ?? "/");
    if (!(from || event.target === pane.current) || !/^(Arrow|Home|End)/.test(event.key)) return;
    event.preventDefault();
    const next = from ? neighbourOf(scene, from, event.key)?.item.id : stop;
    if (next !== undefined) wanted.go(next);
  }

  function onClick(event: MouseEvent) {
    if ((event.target as Element).closest("button, [data-port]") || event.shiftKey) return;
    if (far) camera.reveal({ ...camera.pointAt(event), width: 1, height: 1 });
    else actions.select([]);
  }

  const stop = (
    near.placed.find(({ item }) => item.id === current) ?? near.placed.find((placed) => overlap(camera.seen(), placed))
  )?.item.id;
  const of = <Value,>(sight: Record<string, Value> | undefined, { id }: Item) =>
    sight && Object.hasOwn(sight, id) ? sight[id] : undefined;
  const box = drag && boundsOf([drag.start, drag.end]);
  const overflows = drawn && size && !contains(grown(camera.seen(), 4), scene.bounds);
  return (
    <div className="regraft-canvas" data-draft={Boolean(draft)}>
      <Tools stage={stage} camera={camera} mode={mode} onMode={onMode} onFound={wanted.go} />
      <div className="regraft-field">
        {/* biome-ignore lint/a11y/useSemanticElements: a fieldset cannot clip and scroll as this must */}
        <div
          className="regraft-pane"
          ref={pane}
          tabIndex={-1}
          role="group"
          aria-label="Graph of layers. Arrow keys move, Enter selects, + adds a layer."
          data-dragging={Boolean(drag)}
          {...handlers}
          onKeyDown={onKeyDown}
          onClick={onClick}
          onWheel={({ deltaX: x, deltaY: y, ctrlKey }) =>
            document.fullscreenElement && !ctrlKey && camera.panBy({ x, y })
          }
          onScroll={({ currentTarget: element }) => {
            // The browser scrolls to what it focuses or finds. That becomes a pan.
            camera.panBy({ x: element.scrollLeft, y: element.scrollTop });
            element.scrollTo(0, 0);
          }}
        >
          <div className="regraft-world" ref={world} data-stale={stale}>
            <Wires routes={near.routes} direction={scene.direction} />
            {far && drawn ? (
              <Overview placed={near.placed} zoom={drawn.k} />
            ) : (
              near.placed.map((placed) => {
                const { item } = placed;
                const paths = item.members.map(({ path }) => path);
                return (
                  <Node
                    key={item.id}
                    placed={placed}
                    selected={paths.length > 0 && paths.every((path) => chosen.has(path))}
                    current={item.id === stop}
                    targeted={drag?.over === placed && drag.from !== placed}
                    editable={editable}
                    fate={together(paths.map((path) => fates.get(path)))}
                    trouble={troubles.size ? paths.map((path) => troubles.get(path)).find(Boolean) : undefined}
                    picture={of(thumbnails, item)}
                    health={mode === "gradients" ? of(pictures.gradients, item) : undefined}
                    events={events}
                  />
                );
              })
            )}
            {editable &&
              !far &&
              near.routes.map((route) => (
                <WireButtons key={route.id} route={route} chosen={spot} targeted={route === dropOn} />
              ))}
            {drag && box && (
              <svg className="regraft-drag" aria-hidden="true">
                {drag.from ? <path d={pathThrough([drag.start, drag.end], scene.direction)} /> : <rect {...box} />}
              </svg>
            )}
          </div>
        </div>
        {stage.graph.layers.every(isInput) && editable && (
          <p className="regraft-empty">
            {stage.layers.size
              ? "Press + to add the first layer, or drag one here from the Add tab."
              : "Assign editor.data, or add an InputLayer, to begin."}
          </p>
        )}
        {overflows && <Minimap scene={scene} camera={camera} />}
        {children}
      </div>
    </div>
  );
}
