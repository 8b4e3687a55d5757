import { type ComponentProps, type KeyboardEvent, useRef, useState } from "react";
import { focusedElement } from "../focus";
import { useUnanswered } from "../kernel/hooks";
import { actionFor } from "../keys";

interface Props extends Omit<ComponentProps<"select">, "value"> {
  options: string[];
  value: string;
  onChoose: (option: string) => Promise<unknown> | undefined;
}

/**
 * A menu whose choice changes the model. In a closed menu, the browser takes each arrow key or letter for a choice.
 * Here they only browse, and the choice is made as in a box: on Enter, or when the focus leaves.
 */
export function Menu({ options, value, onChoose, ...rest }: Props) {
  const [chosen, choose] = useUnanswered(value, onChoose);
  const [browsed, setBrowsed] = useState<string | null>(null);
  const inKey = useRef(false);

  function commit(option: string | null) {
    setBrowsed(null);
    if (option !== null && option !== chosen) choose(option);
  }
  /** The change that a key makes comes before any timer. One from the open list comes with no key. */
  function noteKey() {
    inKey.current = true;
    setTimeout(() => {
      inKey.current = false;
    });
  }
  function onKeyDown(event: KeyboardEvent) {
    const takesBack = event.key === "Escape" || actionFor(event, "field") === "undo";
    if (browsed === null || !(takesBack || event.key === "Enter")) return noteKey();
    event.preventDefault();
    event.stopPropagation();
    commit(takesBack ? null : browsed);
  }
  return (
    <select
      value={browsed ?? chosen}
      data-typed={browsed !== null}
      onKeyDown={onKeyDown}
      onKeyPress={noteKey}
      onChange={({ target }) =>
        inKey.current ? setBrowsed(target.value === chosen ? null : target.value) : commit(target.value)
      }
      onBlur={({ currentTarget }) => focusedElement() !== currentTarget && commit(browsed)}
      {...rest}
    >
      {options.map((option) => (
        <option key={option}>{option}</option>
      ))}
    </select>
  );
}
