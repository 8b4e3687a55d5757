/** Keeping the keyboard in the widget, and the widget on the whole screen. */

import { type RefObject, useEffect, useState } from "react";
import { actionFor, type Focus } from "./keys";

/** When the focused element is removed, the focus would fall to the page, and Ctrl+Z with it. */
export function useKeptFocus(root: RefObject<HTMLElement | null>) {
  useEffect(() => {
    const element = root.current;
    if (!element) return;
    let focused: Element | null = null;
    const note = ({ target }: Event) => {
      focused = target instanceof Element && element.contains(target) ? target : null;
    };
    const observer = new MutationObserver(() => {
      if (!focused || focused.isConnected || document.activeElement !== document.body) return;
      const layer = element.querySelector<HTMLElement>('[data-item][aria-pressed="true"]');
      (layer ?? element).focus({ preventScroll: true });
    });
    observer.observe(element, { childList: true, subtree: true });
    for (const type of ["focusin", "pointerdown"]) document.addEventListener(type, note, true);
    return () => {
      observer.disconnect();
      for (const type of ["focusin", "pointerdown"]) document.removeEventListener(type, note, true);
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
      const { target } = event;
      marked?.removeAttribute(NO_SHORTCUTS);
      const ours = target instanceof Element && root.current?.contains(target);
      marked = ours && actionFor(event, focusOf(target)) !== "pass" ? target : null;
      marked?.setAttribute(NO_SHORTCUTS, "");
    };
    addEventListener("keydown", mark, true);
    return () => removeEventListener("keydown", mark, true);
  }, [root]);
}

export function useFullScreen(root: RefObject<HTMLElement | null>, showError: (text: string) => void) {
  const [full, setFull] = useState(false);
  useEffect(() => {
    const note = () => setFull(document.fullscreenElement === root.current);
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
