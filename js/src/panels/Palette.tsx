import { type FormEvent, type KeyboardEvent, useEffect, useRef, useState } from "react";
import { PALETTE_TYPE } from "../canvas/drags";
import { Button } from "../components/Button";
import { describeSpot, type Paths, type Spot, useActions } from "../editing";
import { matching } from "../graph/search";
import { groupBy } from "../grouping";
import { useAnswer, useFields, useTrait } from "../kernel/hooks";
import type { GestureRequest, PaletteEntry, SettingField, Settings } from "../kernel/messages";
import type { ShownGraph } from "../shownGraph";
import { formatShape } from "../text";
import { SettingControl, SettingControls } from "./SettingControl";

const LOOSE: Spot = { kind: "loose", source: null };
/** Of several layers, the first says which types fit. */
const firstOf = (paths: Paths) => [paths].flat()[0] ?? "";

interface Props {
  spot: Spot;
  /** Whether it was opened for this spot, and so takes the keyboard's focus. */
  called: boolean;
  shownGraph: ShownGraph;
  onDone: () => void;
}

export function Palette({ spot: offered, called, shownGraph, onDone }: Props) {
  const entries = useTrait("_catalog").layers;
  const [query, setQuery] = useState("");
  const [chosen, setChosen] = useState<PaletteEntry | null>(null);
  const [loose, setLoose] = useState(false);
  const spot = loose ? LOOSE : offered;
  const search = useRef<HTMLInputElement>(null);
  useEffect(() => {
    if (called && !chosen) search.current?.focus({ preventScroll: true });
  }, [called, chosen]);

  const sources =
    spot.kind === "instead"
      ? (shownGraph.layers.get(firstOf(spot.name))?.sources.map(({ path }) => path) ?? [])
      : [spot.kind === "wire" ? firstOf(spot.after) : spot.source].filter((path) => path !== null);
  const fitting = useAnswer(sources.length ? { type: "fitting", sources } : null);
  const fits = ({ name }: PaletteEntry) => !fitting || Object.hasOwn(fitting, name);
  const found = matching(entries, query, ({ name, group, summary }) => [name, `${group} ${summary}`]);
  const groups = groupBy([...found.filter(fits), ...found.filter((entry) => !fits(entry))], (entry) => {
    if (query.trim()) return fits(entry) ? "Found" : "Found, but not for this spot";
    return fits(entry) ? entry.group : `${entry.group}: not for this spot`;
  });

  function onKeyDown(event: KeyboardEvent<HTMLElement>) {
    const stops = [...event.currentTarget.querySelectorAll<HTMLElement>("input[type=text], [draggable]")];
    const step = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1 }[event.key];
    const at = stops.indexOf(event.target as HTMLElement);
    if (event.key === "Escape") return onDone();
    if (event.key === "Enter" && at === 0)
      setChosen(
        found.find(({ name }) => name.toLowerCase() === query.toLowerCase()) ?? [...groups.values()][0]?.[0] ?? null,
      );
    else if (step && (at > 0 || (at === 0 && event.key === "ArrowDown"))) stops[at + step]?.focus();
    else return;
    event.preventDefault();
  }

  if (chosen)
    return (
      <NewLayer
        entry={chosen}
        spot={chosen.name === "InputLayer" ? LOOSE : spot}
        onBack={() => setChosen(null)}
        onDone={onDone}
      />
    );
  return (
    <section className="regraft-section regraft-palette" aria-label="Palette" onKeyDown={onKeyDown}>
      <div className="regraft-row">
        <input
          ref={search}
          type="text"
          aria-label="Search the palette"
          placeholder="Search layers"
          value={query}
          onChange={(event) => setQuery(event.target.value)}
        />
        <select
          aria-label="Where it goes"
          value={Number(loose)}
          onChange={(event) => setLoose(event.target.value === "1")}
        >
          <option value={0}>{describeSpot(offered)}</option>
          {describeSpot(offered) !== describeSpot(LOOSE) && <option value={1}>{describeSpot(LOOSE)}</option>}
        </select>
      </div>
      {[...groups].map(([group, members]) => (
        <fieldset key={group} className="regraft-row">
          <legend>{group}</legend>
          {members.map((entry) => (
            <button
              key={entry.name}
              type="button"
              draggable
              data-fits={fits(entry)}
              title={
                entry.summary + (fitting && fits(entry) ? ` Gives ${formatShape(fitting[entry.name] ?? [])}.` : "")
              }
              onClick={() => setChosen(entry)}
              onDragStart={(event) => event.dataTransfer.setData(PALETTE_TYPE, entry.name)}
            >
              {entry.name}
            </button>
          ))}
        </fieldset>
      ))}
      {found.length === 0 && <p>No layer has that in its name or description.</p>}
    </section>
  );
}

function gestureFor(spot: Spot, layer: { class_name: string; settings: Settings }): GestureRequest {
  if (spot.kind === "wire") return { type: "insert", ...layer, after: spot.after, before: spot.before };
  return spot.kind === "instead"
    ? { type: "replace", ...layer, name: spot.name }
    : { type: "place", ...layer, source: spot.source };
}

function NewLayer({
  entry,
  spot,
  onBack,
  onDone,
}: {
  entry: PaletteEntry;
  spot: Spot;
  onBack: () => void;
  onDone: () => void;
}) {
  const [actions, described] = [useActions(), useFields("layers", entry.name)];
  const replaces = spot.kind === "instead";
  const inherited = useAnswer(
    replaces ? { type: "inherited", class_name: entry.name, name: firstOf(spot.name) } : null,
  );
  const fields = replaces && !inherited ? null : described;
  const [settings, setSettings] = useState<Settings>({});
  // Enter commits a field and submits the form in one go, before the state has caught up.
  const latest = useRef(settings);
  const [sending, setSending] = useState(false);
  const form = useRef<HTMLFormElement>(null);
  useEffect(() => {
    const first = form.current?.querySelector<HTMLElement>(
      fields?.length ? ".regraft-setting :is(input, select), [type=submit]" : "[type=submit]",
    );
    first?.focus({ preventScroll: true });
    if (first instanceof HTMLInputElement) first.select();
  }, [fields]);

  const gesture = () => gestureFor(spot, { class_name: entry.name, settings: latest.current });
  async function submit(event: FormEvent) {
    event.preventDefault();
    if (sending) return;
    setSending(true);
    const done = await actions.edit(gesture(), spot.kind === "loose" ? spot.at : undefined);
    setSending(false);
    if (done && form.current) onDone(); // Otherwise the user has gone on to something else.
  }
  const shown = { ...inherited, ...settings };
  const render = (field: SettingField) => (
    <SettingControl
      key={field.name}
      field={field}
      value={field.name in shown ? (shown[field.name] ?? null) : field.start}
      onCommit={(value) => {
        latest.current = { ...latest.current, [field.name]: value };
        setSettings(latest.current);
        return undefined;
      }}
    />
  );
  const previews = {
    onPointerEnter: () => replaces && actions.hint(gesture()),
    onPointerLeave: () => actions.hint(null),
  };
  return (
    <form
      className="regraft-section"
      aria-label="New layer"
      ref={form}
      noValidate
      onSubmit={submit}
      onKeyDown={({ key }) => key === "Escape" && onBack()}
    >
      <header>
        {entry.name} <small>{describeSpot(spot)}</small>
      </header>
      <p>{entry.summary}</p>
      <SettingControls fields={fields ?? []} render={render} />
      <footer className="regraft-row">
        <button type="submit" className="regraft-primary" aria-disabled={sending} {...previews}>
          {replaces ? "Replace" : "Add"}
          {sending && "…"}
        </button>
        <Button name="Back" onPress={onBack} />
      </footer>
    </form>
  );
}
