/** Escape cancels a drag. */

/**
 * To be called as the pointer goes down. Until it is released, Escape calls `cancel`, and nothing else hears the key.
 * Returns a function that says whether the drag is cancelled and the pointer still down.
 */
export function cancelOnEscape(cancel: () => void): () => boolean {
  const released = new AbortController();
  const options = { capture: true, signal: released.signal };
  let cancelled = false;
  const hear = (event: KeyboardEvent) => {
    if (event.key !== "Escape") return;
    event.preventDefault();
    event.stopPropagation();
    cancelled = true;
    cancel();
  };
  addEventListener("keydown", hear, options);
  for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => released.abort(), options);
  return () => cancelled && !released.signal.aborted;
}
