import { type KeyboardEvent, type MouseEvent, useCallback, useContext, useMemo, useRef, useState } from "react";
import { flushSync } from "react-dom";
import { Canvas } from "../canvas/Canvas";
import { DraftCard, JoinCard, PreviewCard, TaskCard } from "../canvas/Cards";
import { ActionsContext } from "../editing";
import { focusOf, useFullScreen, useKeptFocus, useOwnKeys } from "../focus";
import { changesOf } from "../graph/changes";
import { isInput } from "../graph/layers";
import { KernelContext, useReadOnly, useTrait, useWatch } from "../kernel/hooks";
import type { PictureMode, Watch } from "../kernel/messages";
import { actionFor, type KeyAction } from "../keys";
import { Results, ResultsThumbnail } from "../panels/Results";
import { useShownGraph } from "../shownGraph";
import { useOnScreen, useSize } from "../size";
import { TABS, useViewState } from "../viewState";
import { Chart } from "./Chart";
import { Footer } from "./Footer";
import { Hints, Notices, ScriptOffer } from "./Notices";
import { Setup } from "./Setup";
import { Side } from "./Side";
import { Toolbar } from "./Toolbar";

/** From this width on, results have a column of their own. */
const WIDE = 1400;
/** The buttons that people press several times in a row, and mean each time. */
const REPEATS = "[data-repeats], [data-repeats] *";

/** Whatever the second click of a double click lands on. The first may have put something else under the pointer. */
function ignoreSecondClick(event: MouseEvent) {
  if (event.detail < 2 || (event.target as Element).matches(REPEATS)) return;
  event.preventDefault();
  event.stopPropagation();
}

export function App() {
  const root = useRef<HTMLElement>(null);
  const [{ connection }, { report, light }, readOnly] = [useContext(KernelContext), useTrait("_edits"), useReadOnly()];
  const shownGraph = useShownGraph();
  const viewState = useViewState(shownGraph);
  const { selected, actions, preview, waiting, joining } = viewState;
  const [fullScreen, toggleFullScreen] = useFullScreen(root, connection.showError);
  useKeptFocus(root);
  useOwnKeys(root);

  const hasScript = useTrait("_script") !== null;
  const wide = (useSize(root)?.width ?? 0) >= WIDE;
  const tabs = TABS.filter(
    (name) =>
      !(name === "Results" && wide && light) &&
      !(readOnly && /Add|Shrink/.test(name)) &&
      !(readOnly && name === "Code" && !hasScript),
  );
  const tab = tabs.includes(viewState.tab) ? viewState.tab : "Layer";
  const [copies, setCopies] = useState(false);
  const [earlier, onEarlier] = useState<string | null>(null);
  const code = { copies, onCopied: useCallback(() => setCopies(false), []), earlier, onEarlier };
  const showScript = (id: string | null) => {
    onEarlier(id);
    viewState.open("Code");
  };

  const [mode, setMode] = useState<PictureMode>("weights");
  const [seen, setSeen] = useState("[]");
  const onSeen = useCallback((paths: string[]) => setSeen(JSON.stringify(paths)), []);
  const [[row, setRow], [output, setOutput]] = [useState(0), useState(0)];
  const watch: Watch = {
    mode,
    paths: mode === "nothing" ? [] : JSON.parse(seen),
    inside: (tab === "Inside" && selected.length === 1 && selected[0]) || null,
    row,
    outcome: light || tab === "Results" ? output : null,
  };
  const showRow = (chosen: number) => {
    setRow(chosen);
    setMode("activations");
  };
  const results = <Results hasThumbnail={light && !wide} onOutput={setOutput} onRow={showRow} />;

  const changes = useMemo(() => {
    if (!preview?.report) return changesOf(shownGraph.draft ? null : report);
    const gone = preview.gesture.type === "remove" ? preview.gesture.names : [];
    return new Map([...changesOf(preview.report, true), ...gone.map((path) => [path, "dropped"] as const)]);
  }, [report, preview, shownGraph.draft]);

  function onKeyDown(event: KeyboardEvent) {
    const target = event.target as HTMLElement;
    if (event.repeat && event.key === "Enter" && !target.matches(REPEATS)) event.preventDefault();
    const action = actionFor(event, focusOf(target));
    if (action === "pass") return;
    event.stopPropagation();
    if (action === "keep") return;
    event.preventDefault();
    const focused = shownGraph.layout.shown.get(target.dataset.item ?? "/")?.item.members.map(({ path }) => path);
    const after = shownGraph.layers.get(focused?.at(-1) ?? "")?.block ?? focused?.at(-1);
    // A selected layer stands for the whole selection, and so does the background.
    const onSelection = focused?.every((path) => selected.includes(path)) ?? target.matches(".regraft, .regraft-pane");
    const names = onSelection ? selected : (focused ?? []);
    const acts: Record<KeyAction, () => unknown> = {
      remove: () => names.length && actions.edit({ type: "remove", names }),
      duplicate: () => names.length && actions.edit({ type: "duplicate", names }),
      rename: () => {
        if (names.length !== 1) return;
        flushSync(() => {
          actions.select(names);
          actions.open("Layer");
        });
        const box = root.current?.querySelector<HTMLInputElement>(".regraft-title input");
        box?.focus();
        box?.select();
      },
      undo: actions.undo,
      redo: () => connection.ask({ type: "redo" }),
      selectAll: () =>
        actions.select(shownGraph.graph.layers.filter((layer) => !isInput(layer)).map(({ path }) => path)),
      search: () => root.current?.querySelector<HTMLElement>(".regraft-search input")?.focus(),
      add: () =>
        actions.add(
          after === undefined || (onSelection && selected.length > (focused?.length ?? 0))
            ? viewState.spot
            : { kind: "wire", after, before: null },
        ),
      escape: () =>
        waiting ? viewState.answer(false) : joining || tab === "Add" ? viewState.cancel() : actions.select([]),
    };
    if (!event.repeat) acts[action]();
  }

  const joined = joining && shownGraph.layers.get(joining.target);
  return (
    <ActionsContext value={actions}>
      <section
        className="regraft"
        aria-label="Model editor"
        ref={root}
        tabIndex={-1}
        data-wide={wide}
        onKeyDown={onKeyDown}
        onClickCapture={ignoreSecondClick}
        onPointerEnter={connection.checkForLost}
      >
        <Watcher watch={useOnScreen(root) && !readOnly ? watch : null} />
        <Toolbar
          epochs={viewState.epochs}
          waiting={waiting > 0}
          fullScreen={fullScreen}
          onFullScreen={toggleFullScreen}
          onCode={() => {
            setCopies(true);
            showScript(null);
          }}
        />
        <Setup confirms={viewState.confirms} onConfirms={viewState.setConfirms} />
        <div className="regraft-body" data-direction={shownGraph.direction}>
          <Canvas
            shownGraph={shownGraph}
            changes={changes}
            selected={selected}
            spot={tab === "Add" ? viewState.spot : null}
            mode={mode}
            onMode={setMode}
            onSeen={onSeen}
          >
            <div className="regraft-cards">
              <Notices />
              <ScriptOffer onShow={showScript} />
              {!shownGraph.draft && !readOnly && !joined && !preview && <Hints />}
              <TaskCard />
              {shownGraph.draft && <DraftCard draft={shownGraph.draft} />}
              {joined && <JoinCard source={joining.source} target={joined} onDone={viewState.cancel} />}
              {preview && (
                <PreviewCard
                  preview={preview}
                  waiting={waiting}
                  from={viewState.askedFrom}
                  onAnswer={viewState.answer}
                />
              )}
            </div>
          </Canvas>
          <Side {...{ shownGraph, viewState, tabs, tab, code, results }} onRow={setRow} />
          <div className="regraft-watch">
            <Chart />
            {light && (wide ? results : <ResultsThumbnail />)}
          </div>
        </div>
        <Footer layers={shownGraph.layers.size} />
      </section>
    </ActionsContext>
  );
}

/** A component of its own, so that the progress that it follows does not draw the whole app again. */
function Watcher({ watch }: { watch: Watch | null }) {
  useWatch(watch);
  return null;
}
