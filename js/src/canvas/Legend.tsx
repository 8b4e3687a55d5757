/** What the colours of the layers mean. It also has those measured that have to be. */

import { useEffect, useRef } from "react";
import { Button } from "../components/Button";
import { useActions } from "../editing";
import { useAsk, useIsWorking, useReadOnly, useTrait } from "../kernel/hooks";
import { counted, listed } from "../text";
import { type Colouring, needsProfile, type Painter, tieColour, tieName } from "./colours";

const MEANINGS = {
  params: "",
  flops: "for one row",
  milliseconds: "as measured here",
  importance: "if the layer is bypassed",
};

export function Legend({ by, scale, ties }: { by: Colouring; scale: Painter["scale"]; ties: string[][] }) {
  if (by === "type") return null;
  return (
    <section className="regraft-legend" aria-label="Legend">
      {by === "ties" ? (
        <Ties ties={ties} />
      ) : (
        scale && (
          <span>
            {scale[0]} <i className="regraft-heat" /> {scale[1]} <small>{MEANINGS[by]}</small>
          </span>
        )
      )}
      {needsProfile(by) && <Measuring isBlank={scale === null} />}
    </section>
  );
}

function Ties({ ties }: { ties: string[][] }) {
  const [{ select }, draft] = [useActions(), useTrait("_draft")];
  if (ties.length === 0) return <small>{draft ? "A draft's ties are not known." : "No layers are tied."}</small>;
  return ties.map((paths, place) => (
    <Button
      key={paths.join()}
      name={`Tie ${tieName(place)}`}
      title={`Select ${listed(paths)}`}
      onPress={() => select(paths)}
    >
      <i style={{ background: tieColour(place) }} /> Tie {tieName(place)}{" "}
      <small>{counted(paths.length, "layer")}</small>
    </Button>
  ));
}

/** It measures when it is first shown and, if the model is light, after each edit. */
function Measuring({ isBlank }: { isBlank: boolean }) {
  const [profile, { light }, { version }] = [useTrait("_profile"), useTrait("_edits"), useTrait("_setup")];
  const [ask, readOnly, working, draft] = [useAsk(), useReadOnly(), useIsWorking(), useTrait("_draft")];
  const [possible, askedAt] = [!readOnly && !working && !draft, useRef<number | null>(null)];
  useEffect(() => {
    if (!possible || askedAt.current === version || !(light || askedAt.current === null)) return;
    askedAt.current = version;
    if (!profile) ask({ type: "profile" });
  });
  const state = !profile ? "Not measured." : profile.outdated ? "The weights or the data have changed since." : null;
  return (
    <>
      <small title={profile?.notes.join(" ")}>
        {working && !profile ? "Measuring…" : (state ?? (isBlank && profile?.notes.join(" ")))}
      </small>
      <Button name={profile ? "Measure again" : "Measure"} onPress={possible ? () => ask({ type: "profile" }) : null} />
    </>
  );
}
