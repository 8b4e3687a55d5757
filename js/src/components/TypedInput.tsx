import { type ComponentProps, useRef, useState } from "react";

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
  const [typed, setTyped] = useState<string[] | null>(null);
  const sent = useRef<string[] | null>(null);

  async function commit() {
    if (typed === null || typed === sent.current) return;
    sent.current = typed;
    onTyping?.(null);
    if (typed.join("\n") !== texts.join("\n")) await onCommit(typed);
    setTyped((now) => (now === typed ? null : now));
  }
  function type(next: string[] | null) {
    setTyped(next);
    onTyping?.(next);
  }

  const shown = typed?.length === texts.length ? typed : texts;
  return (
    <span className="regraft-boxes">
      {shown.map((text, index) => (
        <input
          key={index}
          id={index ? undefined : id}
          aria-label={index ? `${label}, part ${index + 1}` : label}
          value={text}
          spellCheck={false}
          autoComplete="off"
          onChange={(event) => type(shown.with(index, event.target.value))}
          // When the whole window loses the focus, the typing is not over.
          onBlur={({ currentTarget, relatedTarget }) =>
            document.hasFocus() && !currentTarget.parentNode?.contains(relatedTarget) && commit()
          }
          onKeyDown={({ key }) => (key === "Enter" ? commit() : key === "Escape" && type(null))}
          {...rest}
        />
      ))}
    </span>
  );
}
