import { type ComponentProps, useState } from "react";
import { focusedElement } from "../focus";
import { useUnanswered } from "../kernel/hooks";

interface Props extends Omit<ComponentProps<"input">, "value"> {
  /** The actual value: one text for each box. */
  texts: string[];
  onCommit: (texts: string[]) => Promise<unknown> | undefined;
  /** Hears each keystroke, and null when typing ends. */
  onTyping?: (texts: string[] | null) => void;
}

/**
 * One box, or a row of them, that commits once: on Enter, or when the focus leaves. What is typed stands in for the
 * actual value until the kernel has answered, yes or no, so no update can take it away.
 */
export function TypedInput({ texts, onCommit, onTyping, id, "aria-label": label, ...rest }: Props) {
  const [committed, send] = useUnanswered(texts, onCommit);
  const [typed, setTyped] = useState<string[] | null>(null);

  function commit() {
    if (typed === null) return;
    type(null);
    if (typed.join("\n") !== committed.join("\n")) send(typed);
  }
  function type(next: string[] | null) {
    setTyped(next);
    onTyping?.(next);
  }

  const shown = [typed, committed].find((each) => each?.length === texts.length) ?? texts;
  return (
    <span className="regraft-boxes">
      {shown.map((text, index) => (
        <input
          key={index}
          id={index ? undefined : id}
          aria-label={index ? `${label}, part ${index + 1}` : label}
          value={text}
          data-typed={typed !== null}
          spellCheck={false}
          autoComplete="off"
          onChange={(event) => type(shown.with(index, event.target.value))}
          // When the whole window loses the focus, the box keeps it, and the typing is not over.
          onBlur={({ currentTarget, relatedTarget }) =>
            focusedElement() !== currentTarget && !currentTarget.parentNode?.contains(relatedTarget) && commit()
          }
          onKeyDown={({ key }) => (key === "Enter" ? commit() : key === "Escape" && type(null))}
          {...rest}
        />
      ))}
    </span>
  );
}
