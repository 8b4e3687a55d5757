import { type KeyboardEvent, type ReactNode, useId } from "react";

interface Props<Name> {
  names: Name[];
  active: Name;
  onChoose: (name: Name) => void;
  children: ReactNode;
}

export function Tabs<Name extends string>({ names, active, onChoose, children }: Props<Name>) {
  const id = useId();
  function onKeyDown(event: KeyboardEvent<HTMLElement>) {
    const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    const next = (names.indexOf(active) + step + names.length) % names.length;
    onChoose(names[next] ?? active);
    (event.currentTarget.children[next] as HTMLElement).focus();
  }
  return (
    <div className="regraft-tabs">
      <div role="tablist" aria-label="Panels" onKeyDown={onKeyDown}>
        {names.map((name, place) => (
          <button
            key={name}
            id={id + place}
            type="button"
            role="tab"
            tabIndex={name === active ? 0 : -1}
            aria-selected={name === active}
            onClick={() => onChoose(name)}
          >
            {name}
          </button>
        ))}
      </div>
      {/* biome-ignore lint/a11y/noNoninteractiveTabindex: it scrolls, so the keyboard must reach it */}
      <div key={active} role="tabpanel" aria-labelledby={id + names.indexOf(active)} tabIndex={0}>
        {children}
      </div>
    </div>
  );
}
