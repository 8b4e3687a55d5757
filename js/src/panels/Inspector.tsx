import { Fragment, type KeyboardEvent, useState } from "react";
import { Button } from "../components/Button";
import { TypedInput } from "../components/TypedInput";
import { oneOrSeveral, useActions } from "../editing";
import { focusGraph } from "../focus";
import { isInput, type Layer } from "../graph/layers";
import { willBeFrozen } from "../graph/pending";
import { usePending, useReadOnly, useTrait } from "../kernel/hooks";
import type { GestureRequest, Json, SettingField, Settings } from "../kernel/messages";
import type { ShownGraph } from "../shownGraph";
import { counted, formatBytes, formatLarge, formatSetting, formatShape, objectIn } from "../text";
import { fieldFor, MIXED, SettingControl, SettingControls } from "./SettingControl";
import { Widths } from "./Widths";
import { Wiring } from "./Wiring";

export function Inspector({ layers, shownGraph }: { layers: Layer[]; shownGraph: ShownGraph }) {
  const [actions, readOnly, pending] = [useActions(), useReadOnly(), usePending()];
  const [layer] = layers.length === 1 ? layers : [];
  const block = layer?.block;
  const own = layer?.weights.filter(([name]) => !(layer.wiring && name.includes("/"))) ?? [];
  const names = layers.map(({ path }) => path);
  const trainable = layers.filter(({ role }) => role === "layer" || role === "model");
  const frozen = trainable.length > 0 && trainable.every((each) => willBeFrozen(each, pending));
  const sum = (size: (layer: Layer) => number) => layers.reduce((total, each) => total + size(each), 0);
  const [params, flops] = [sum((each) => each.params), sum((each) => each.flops ?? Number.NaN)];
  const [paths, widths] = [oneOrSeveral(names), layer && shownGraph.widths.get(layer.path)];
  const editable = !layers.some((each) => each.block);
  const problem = layer && shownGraph.draft?.problems[layer.path];
  // The fields start afresh for another layer, but not for a new name: someone may be typing in them. The buttons
  // stay, since an answer may come in the middle of a press.
  const [shown, setShown] = useState({ path: layer?.path, key: 0 });
  if (shown.path !== layer?.path) {
    const renamed = shown.path !== undefined && layer !== undefined && !shownGraph.layers.has(shown.path);
    setShown({ path: layer?.path, key: shown.key + Number(!renamed) });
  }

  function endRenaming(event: KeyboardEvent) {
    if (!["Enter", "Escape"].includes(event.key) || event.nativeEvent.isComposing) return;
    event.preventDefault();
    const { currentTarget } = event;
    queueMicrotask(() => focusGraph(currentTarget)); // Once the box has let go of its text, which leaving it would commit.
  }
  const button = (name: string, gesture: GestureRequest, possible: boolean, previews = false) => {
    const [show, hide] = [() => previews && possible && actions.hint(gesture), () => previews && actions.hint(null)];
    const events = { onPointerEnter: show, onFocus: show, onPointerLeave: hide, onBlur: hide };
    // Each press of Duplicate is meant, however quick.
    const repeats = gesture.type === "duplicate" || undefined;
    return (
      <Button
        name={name}
        data-repeats={repeats}
        {...events}
        onPress={possible && !readOnly ? () => actions.edit(gesture) : null}
      />
    );
  };
  return (
    <section
      className="regraft-section regraft-inspector"
      aria-label="Layer settings"
      onFocus={({ target }) => target.matches("input, select") && actions.keepSelection()}
    >
      {/* biome-ignore lint/a11y/noStaticElementInteractions: it hears the keys of the box in it */}
      <header className="regraft-title" key={shown.key} onKeyDown={endRenaming}>
        {layer ? (
          <>
            <TypedInput
              aria-label="name"
              title={block ? undefined : "Type to rename"}
              disabled={readOnly || Boolean(block)}
              texts={[layer.name]}
              onCommit={([to = ""]) => actions.edit({ type: "rename", name: layer.path, to })}
            />
            <small>{layer.type}</small>
          </>
        ) : (
          counted(layers.length, "layer")
        )}
      </header>
      <div className="regraft-row">
        {button(frozen ? "Unfreeze" : "Freeze", { type: frozen ? "unfreeze" : "freeze", names }, trainable.length > 0)}
        {button("Duplicate", { type: "duplicate", names }, !layers.some(isInput))}
        <Button
          name="Replace"
          onPress={
            readOnly || !editable || layers.some(isInput) ? null : () => actions.add({ kind: "instead", name: paths })
          }
        />
        {!layer && (
          <Button
            name="Add after each"
            onPress={readOnly || !editable ? null : () => actions.add({ kind: "wire", after: paths, before: null })}
          />
        )}
        {button("Reset", { type: "reset", names }, params > 0, true)}
        {button("Delete", { type: "remove", names }, true, true)}
      </div>
      {problem?.text && <p data-kind="warning">{problem.text}</p>}
      <p className="regraft-facts">
        <span>{counted(params, "parameter")}</span> <span>{formatBytes(sum((each) => each.bytes))}</span>{" "}
        <span title="For one row, forward. A multiply-add counts as two.">
          {Number.isNaN(flops) ? "FLOPs unknown" : `${formatLarge(flops)} FLOPs`}
        </span>{" "}
        {own.slice(0, 8).map(([name, shape]) => (
          <span key={name}>
            {name} {formatShape(shape)}{" "}
          </span>
        ))}
      </p>
      {layer?.wiring === "unknown" && <p>Its call cannot be followed, so its sublayers are drawn with no wires.</p>}
      {layer && block && (
        <>
          <p>
            The code of {block} makes this sublayer, from its own settings.{" "}
            <Button name={`Settings of ${block}`} onPress={() => actions.select([block])} />
          </p>
          <SublayerSettings layer={layer} />
        </>
      )}
      <Fragment key={`fields ${shown.key}`}>
        {layer && widths && <Widths path={layer.path} widths={widths} ties={shownGraph.ties} />}
        {editable && (
          <fieldset disabled={readOnly}>
            <LayerSettings key={layer ? layer.type : names.join()} layers={layers} />
            {layer && <Wiring layer={layer} shownGraph={shownGraph} />}
          </fieldset>
        )}
      </Fragment>
    </section>
  );
}

/** A constructor often says nothing of an argument's type, and then its present value has to. */
function suitedTo(field: SettingField, value: Json | undefined): SettingField {
  if (field.control !== "value" || field.help) return field;
  return { ...field, control: typeof value === "number" ? "number" : typeof value === "boolean" ? "boolean" : "value" };
}

function SublayerSettings({ layer }: { layer: Layer }) {
  const given = Object.entries(layer.settings.values).filter(([, value]) => value !== null);
  return (
    <dl className="regraft-values" aria-label="Settings of the sublayer">
      {given.map(([name, value]) => (
        <div key={name}>
          <dt>{name}</dt>
          <dd>{formatSetting(value)}</dd>
        </div>
      ))}
    </dl>
  );
}

/** A slip of the finger must not build an enormous layer before it is even committed. */
const isHuge = (value: Json) => typeof value === "number" && value > 2048;

/** The layer's settings, each with its value. */
function settingsOf(layer: Layer, all: Record<string, SettingField[]>): [SettingField, Json][] {
  const { fields: key, is_stock: isStock, values: settings } = layer.settings;
  const described = layer.role === "model" ? [] : (all[key] ?? []);
  const others = Object.entries(settings).filter(([key]) => !described.some(({ name }) => name === key));
  // Keras leaves a setting out of a config only at its default. Of a user's layer, such a value is not known.
  const known = ({ name, start }: SettingField) => name in settings || start === null || isStock;
  const fields = [
    ...described.filter(known).map((field) => suitedTo(field, settings[field.name])),
    ...others.map(([key, value]) => ({ ...fieldFor(key, value), ...(described.length ? { common: false } : {}) })),
  ];
  return fields.map((field) => [field, field.name in settings ? (settings[field.name] ?? null) : field.start]);
}

/** The settings that all the layers have. A change is made in all of them, as one edit. */
function LayerSettings({ layers }: { layers: Layer[] }) {
  const [actions, described] = [useActions(), useTrait("_fields")];
  const [first = [], ...others] = layers.map((layer) => settingsOf(layer, described));
  const shared = first.flatMap(([field, value]) => {
    const values = others.flatMap((each) => each.filter(([{ name }]) => name === field.name)).map(([, its]) => its);
    const agree = values.every((its) => JSON.stringify(its) === JSON.stringify(value));
    const isCode = [value, ...values].some((each) => objectIn(each)?.is_code);
    return values.length < others.length || isCode ? [] : [[field, agree ? value : MIXED] as const];
  });
  const values = new Map(shared);

  const paths = oneOrSeveral(layers.map(({ path }) => path));
  const update = (changes: Settings): GestureRequest => ({ type: "update", name: paths, settings: changes });
  const changesFor = ({ name, family }: SettingField, value: Json, part?: Settings): Settings => {
    if (family !== "layers") return { [name]: value };
    // A wrapper hands a setting on to all that it wraps, and makes its backward layer anew if it has none.
    if (part && name !== "backward_layer") return part;
    return {
      ...(layers.every(({ settings }) => "backward_layer" in settings.values) ? { backward_layer: null } : {}),
      [name]: value,
    };
  };
  const render = (field: SettingField) => (
    <SettingControl
      key={field.name}
      field={field}
      value={values.get(field) ?? null}
      onCommit={(value, part) => actions.edit(update(changesFor(field, value, part)))}
      onTyping={(value) =>
        actions.hint(value == null || [value].flat().some(isHuge) ? null : update({ [field.name]: value }))
      }
    />
  );
  return <SettingControls fields={[...values.keys()]} render={render} />;
}
