/** Keeping the keyboard in the widget, and the widget on the whole screen. */

import { type RefObject, useEffect, useState } from "react";
import { actionFor, type Focus } from "./keys";

// marimo puts a widget in a shadow DOM. Of anything in one, `document` and `window` are told only the element around it.

/** Null if the page itself has the focus. */
export function focusedElement(): Element | null {
  let element = document.activeElement;
  while (element?.shadowRoot?.activeElement) element = element.shadowRoot.activeElement;
  return element === document.body ? null : element;
}

/** For a listener on `document` or `window`: the target of the event, if that is within this element. */
export function targetWithin(element: Element | null, event: Event): Element | null {
  const [target] = event.composedPath();
  return target instanceof Element && element?.contains(target) ? target : null;
}

/** On a selected layer, or else on the background. `inWidget` is any element of the widget. */
export function focusGraph(inWidget: Element) {
  const pane = inWidget.closest(".regraft")?.querySelector<HTMLElement>(".regraft-pane");
  (pane?.querySelector<HTMLElement>('[data-item][aria-pressed="true"]') ?? pane)?.focus({ preventScroll: true });
}

/** When the focused element is removed, the focus would fall to the page, and Ctrl+Z with it. */
export function useKeptFocus(root: RefObject<HTMLElement | null>) {
  useEffect(() => {
    const element = root.current;
    if (!element) return;
    let focused: Element | null = null;
    const note = (event: Event) => {
      focused = targetWithin(element, event);
    };
    const observer = new MutationObserver(() => {
      if (focused && !focused.isConnected && !focusedElement()) focusGraph(element);
    });
    observer.observe(element, { childList: true, subtree: true });
    const listening = new AbortController();
    // A move of the focus within a shadow DOM is not heard outside it.
    for (const each of [document, element])
      for (const type of ["focusin", "pointerdown"])
        each.addEventListener(type, note, { capture: true, signal: listening.signal });
    return () => {
      observer.disconnect();
      listening.abort();
    };
  }, [root]);
}

const NO_SHORTCUTS = "data-lm-suppress-shortcuts";

/** Of the boxes, only those of a layer hold what Undo takes back. */
export function focusOf(target: Element): Focus {
  if (target.matches('select:not([data-typed="true"]), [type="range"], .regraft-inspector [data-typed="false"]'))
    return "field";
  return target.matches("input:not([type=checkbox]), select, textarea") ? "text" : "other";
}

/** Notebook 7 takes its shortcuts before the widget hears the key, unless the focused element has this mark. */
export function useOwnKeys(root: RefObject<HTMLElement | null>) {
  useEffect(() => {
    let marked: Element | null = null;
    const mark = (event: KeyboardEvent) => {
      const target = targetWithin(root.current, event);
      marked?.removeAttribute(NO_SHORTCUTS);
      marked = target && actionFor(event, focusOf(target)) !== "pass" ? target : null;
      marked?.setAttribute(NO_SHORTCUTS, "");
    };
    addEventListener("keydown", mark, true);
    return () => removeEventListener("keydown", mark, true);
  }, [root]);
}

export function useFullScreen(root: RefObject<HTMLElement | null>, showError: (text: string) => void) {
  const [full, setFull] = useState(false);
  useEffect(() => {
    const note = () => setFull(Boolean(root.current?.matches(":fullscreen")));
    document.addEventListener("fullscreenchange", note);
    return () => document.removeEventListener("fullscreenchange", note);
  }, [root]);
  const toggle = async () => {
    try {
      await (full ? document.exitFullscreen() : root.current?.requestFullscreen());
    } catch {
      showError("This page does not let the widget take the whole screen.");
    }
  };
  return [full, toggle] as const;
}
