import { type ComponentProps, useEffect, useRef, useState } from "react";
import { focusedElement } from "../focus";

interface Props extends ComponentProps<"button"> {
  /** What it shows, unless it has children. */
  name: string;
  /** Null disables it. */
  onPress: (() => void) | null;
  primary?: boolean;
}

/** Not `disabled`, which would throw the keyboard's focus out of the widget. */
export function Button({ name, onPress, primary, children, ...rest }: Props) {
  return (
    <button
      type="button"
      className={primary ? "regraft-primary" : undefined}
      aria-disabled={!onPress}
      onClick={() => onPress?.()}
      {...rest}
    >
      {children ?? name}
    </button>
  );
}

/** For what is meant only once. It is disabled, and shows that it waits, until the kernel has answered. */
export function OnceButton({ name, onPress, ...rest }: Props & { onPress: () => Promise<unknown> }) {
  const [waits, setWaits] = useState(false);
  async function press() {
    setWaits(true);
    await onPress();
    setWaits(false);
  }
  return <Button name={waits ? `${name}…` : name} onPress={waits ? null : press} {...rest} />;
}

const ICONS = {
  plus: "M8 3v10M3 8h10",
  minus: "M3 8h10",
  cross: "M4 4l8 8M12 4l-8 8",
  fit: "M2 5V2h3M11 2h3v3M14 11v3h-3M5 14H2v-3M6 6h4v4H6z",
  right: "M2 8h11M9 4l4 4-4 4",
  down: "M8 2v11M4 9l4 4 4-4",
  fold: "M4 2l4 4 4-4M4 14l4-4 4 4",
  unfold: "M4 6l4-4 4 4M4 10l4 4 4-4",
  compare: "M2 5h11M10 2l3 3-3 3M14 11H3M6 8l-3 3 3 3",
  enlarge: "M9 2h5v5M14 2L9.5 6.5M7 14H2V9M2 14l4.5-4.5",
  shrink: "M14 7H9V2M9 7l5-5M2 9h5v5M7 9l-5 5",
};

export function IconButton({ icon, ...rest }: Props & { icon: keyof typeof ICONS }) {
  return (
    <Button className="regraft-icon" aria-label={rest.name} title={rest.name} {...rest}>
      <svg viewBox="0 0 16 16" aria-hidden="true">
        <path d={ICONS[icon]} />
      </svg>
    </Button>
  );
}

interface QuestionProps {
  text: string;
  yes: string;
  no: string;
  onAnswer: (yes: boolean) => void;
}

/** Asked before what cannot be undone. The focus goes to "no", so a second Enter loses nothing, and then back. */
export function Question({ text, yes, no, onAnswer }: QuestionProps) {
  const safe = useRef<HTMLButtonElement>(null);
  const from = useRef(focusedElement());
  useEffect(() => safe.current?.focus(), []);
  const answer = (given: boolean) => () => {
    if (from.current instanceof HTMLElement) from.current.focus();
    onAnswer(given);
  };
  return (
    <div className="regraft-entry" data-kind="warning">
      <span role="alert">{text}</span>
      <Button name={yes} onPress={answer(true)} />
      <Button name={no} onPress={answer(false)} ref={safe} />
    </div>
  );
}
