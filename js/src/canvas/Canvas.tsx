import {
  type KeyboardEvent,
  type MouseEvent,
  type ReactNode,
  useEffect,
  useLayoutEffect,
  useMemo,
  useRef,
  useState,
} from "react";
import { type Spot, useActions } from "../editing";
import { type Change, together } from "../graph/changes";
import { type Box, boundsOf, contains, grown, overlap, pathThrough } from "../graph/geometry";
import { type Item, withOpen } from "../graph/groups";
import { isInput, parentOf } from "../graph/layers";
import { LAYER } from "../graph/layout";
import { neighbourOf, successorOf } from "../graph/neighbours";
import { wordsOf } from "../graph/pending";
import { useInsight, usePending, useReadOnly, useStale, useTrait } from "../kernel/hooks";
import type { PictureMode, ProblemView } from "../kernel/messages";
import type { ShownGraph } from "../shownGraph";
import { useSize } from "../size";
import { useCamera } from "./camera";
import { type Colouring, painterOf } from "./colours";
import { useDrags } from "./drags";
import { Legend } from "./Legend";
import { Node, type NodeEvents } from "./Node";
import { Minimap, Overview } from "./Overview";
import { useReveal } from "./reveal";
import { Tools } from "./Tools";
import { WireButtons, Wires } from "./Wires";

/** A graph of up to this many nodes is drawn whole. Of a larger one, only what is near the view. */
const MOST_UNCULLED = 80;
/** With more than this near the view, text could not be read anyway. */
const MOST_DRAWN = 220;

interface Props {
  shownGraph: ShownGraph;
  changes: Map<string, Change | undefined>;
  selected: string[];
  spot: Spot | null;
  mode: PictureMode;
  onMode: (mode: PictureMode) => void;
  /** Hears which layers are on screen. */
  onSeen: (paths: string[]) => void;
  children: ReactNode;
}

export function Canvas({ shownGraph, changes, selected, spot, mode, onMode, onSeen, children }: Props) {
  const { layout, draft, ties } = shownGraph;
  const [pane, content] = [useRef<HTMLDivElement>(null), useRef<HTMLDivElement>(null)];
  const [actions, editable, pictures] = [useActions(), !useReadOnly(), useTrait("_pictures")];
  const activations = useInsight("activations");
  const stale = useStale(mode === "activations" ? activations : pictures);
  const thumbnails = mode === "activations" ? activations.layers : mode === "weights" ? pictures.weights : undefined;
  const size = useSize(pane);
  const { drawn, controls: camera } = useCamera(pane, content, layout, size);
  const { drag, dropOn, handlers } = useDrags(layout, camera);

  const [[colouring, setColouring], profile] = [useState<Colouring>("type"), useTrait("_profile")];
  const painter = useMemo(() => {
    const solid = layout.placed.filter(({ open }) => !open).map(({ item }) => item);
    return painterOf(colouring, solid, profile, ties);
  }, [colouring, layout, profile, ties]);

  const near = useMemo(() => {
    const keeps = (box: Box) => Boolean(drawn && (layout.placed.length <= MOST_UNCULLED || overlap(drawn.box, box)));
    return { placed: layout.placed.filter(keeps), routes: layout.routes.filter(({ bounds }) => keeps(bounds)) };
  }, [layout, drawn]);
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

  const pending = usePending();
  const [current, setCurrent] = useState<string | null>(null);
  const reveal = useReveal(shownGraph, selected, pane, pending.length > 0, (placed, focus) => {
    // In a draft, its problem is written below it.
    camera.reveal({ ...placed, ...LAYER, height: LAYER.height + (draft ? 36 : 0) });
    if (focus) setCurrent(placed.item.id);
  });

  // An edit may take away the layer that has the focus. Which one had it can only be asked before that is drawn.
  const [focused, drawnLayout] = [pane.current?.querySelector<HTMLElement>("[data-item]:focus"), useRef(layout)];
  useLayoutEffect(() => {
    const before = drawnLayout.current;
    drawnLayout.current = layout;
    const id = focused && !focused.isConnected ? focused.dataset.item : current;
    const next = id && before !== layout && before.shown.has(id) && successorOf(id, before, layout)?.item.id;
    if (next && focused?.isConnected === false) reveal.go(next);
    else if (next) setCurrent(next);
  });

  const chosen = useMemo(() => new Set(selected), [selected]);
  const latest = useRef(chosen);
  latest.current = chosen;
  const { setFolds } = shownGraph;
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
        reveal.ignore(extend ? toggled : paths);
        actions.select(extend ? toggled : paths);
      },
      fold(item, open) {
        setCurrent(item.id);
        setFolds((folds) => withOpen(folds, [item], open));
      },
      makeOutput: (name) => actions.edit({ type: "output", name, instead: null }),
    }),
    [actions, setFolds, reveal, pane],
  );

  const problems = useMemo(() => {
    const found = new Map<string, ProblemView>();
    for (const [path, problem] of Object.entries(draft?.problems ?? {})) {
      for (let each = path; each; each = parentOf(each)) found.set(each, problem);
    }
    return found;
  }, [draft]);

  const words = useMemo(() => wordsOf(pending), [pending]);

  function onKeyDown(event: KeyboardEvent) {
    const from = layout.shown.get((event.target as HTMLElement).dataset.item ?? "/");
    if (!(from || event.target === pane.current) || !/^(Arrow|Home|End)/.test(event.key)) return;
    event.preventDefault();
    const next = from ? neighbourOf(layout, from, event.key)?.item.id : stop;
    if (next !== undefined) reveal.goOn(next);
  }

  function onClick(event: MouseEvent) {
    if ((event.target as Element).closest("button, [data-port]") || event.shiftKey) return;
    if (far) camera.reveal({ ...camera.pointAt(event), width: 1, height: 1 });
    else actions.select([]);
  }

  const stop = (
    near.placed.find(({ item }) => item.id === current) ??
    near.placed.find((placed) => placed.item.kind !== "step" && overlap(camera.seen(), placed))
  )?.item.id;
  const of = <Value,>(insight: Record<string, Value> | undefined, { id }: Item) =>
    insight && Object.hasOwn(insight, id) ? insight[id] : undefined;
  const box = drag && boundsOf([drag.start, drag.end]);
  const overflows = drawn && size && !contains(grown(camera.seen(), 4), layout.bounds);
  return (
    <div className="regraft-canvas" data-draft={Boolean(draft)}>
      <Tools {...{ shownGraph, camera, mode, onMode, colouring }} onColouring={setColouring} onFound={reveal.go} />
      <Legend by={colouring} scale={painter.scale} ties={ties} />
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
          <div className="regraft-content" ref={content} data-stale={stale}>
            <Wires routes={near.routes} direction={layout.direction} />
            {far && drawn ? (
              <Overview placed={near.placed} painter={painter} zoom={drawn.k} />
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
                    change={together(paths.map((path) => changes.get(path)))}
                    doing={words.size ? paths.map((path) => words.get(path)).find(Boolean) : undefined}
                    problem={problems.size ? paths.map((path) => problems.get(path)).find(Boolean) : undefined}
                    picture={of(thumbnails, item)}
                    health={mode === "gradients" ? of(pictures.gradients, item) : undefined}
                    painter={painter}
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
                {drag.from ? <path d={pathThrough([drag.start, drag.end], layout.direction)} /> : <rect {...box} />}
              </svg>
            )}
          </div>
        </div>
        {shownGraph.graph.layers.every(isInput) && editable && (
          <p className="regraft-empty">
            {shownGraph.layers.size
              ? "Press + to add the first layer, or drag one here from the Add tab."
              : "Assign editor.data, or add an InputLayer, to begin."}
          </p>
        )}
        {overflows && <Minimap layout={layout} painter={painter} camera={camera} />}
        {children}
      </div>
    </div>
  );
}
