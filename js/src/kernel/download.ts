/** Having the kernel export a file, and fetching it in pieces. */

import type { Connection } from "./connection";
import type { DownloadView, ExportRequest, Request } from "./messages";

const POLL_MS = 250;
/** Enough to hide a distant server's delay, and so few that a click does not queue behind them. */
const PIECES_AT_ONCE = 3;
/** A piece is lost if the connection drops for a moment. */
const TRIES = 3;

/** Rejects with the kernel's refusal, or when `signal` aborts. However it ends, the kernel is told to drop the file. */
export async function download(
  ask: Connection["ask"],
  request: ExportRequest,
  signal: AbortSignal,
  onProgress: (view: DownloadView, bytes: number) => void,
): Promise<DownloadView & { file: Blob }> {
  const { result: key, error } = await ask<"export">(request);
  if (key === null) throw new Error(error ?? "");
  let hasEnded = false;
  const end = () => {
    if (!hasEnded) ask({ type: "end_download", key });
    hasEnded = true;
  };
  async function answer<Type extends Request["type"]>(question: Request & { type: Type }) {
    let first: string | undefined;
    for (let tries = 0; tries < TRIES; tries++) {
      signal.throwIfAborted();
      const { result, error } = await ask<Type>(question);
      signal.throwIfAborted();
      if (error === null && !hasEnded) return result;
      first ??= error ?? "";
    }
    throw new Error(first);
  }
  async function written(key: string) {
    for (;;) {
      const view = await answer({ type: "download", key });
      if (view) return view;
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    }
  }

  // At once, since a page that is closing runs no later step.
  signal.addEventListener("abort", end);
  try {
    const view = await written(key);
    // Blobs, since a browser moves those to its disk when they are many.
    const pieces: Blob[] = [];
    let [next, bytes] = [0, 0];
    const fetchPieces = async () => {
      while (next < view.pieces) {
        const index = next++;
        const piece = new Blob([(await answer({ type: "piece", key, index })) ?? ""]);
        pieces[index] = piece;
        bytes += piece.size;
        onProgress(view, bytes);
      }
    };
    await Promise.all(Array.from({ length: PIECES_AT_ONCE }, fetchPieces));
    if (bytes !== view.size)
      throw new Error(`Cannot download "${view.name}": this notebook did not pass all of it on.`);
    // With a type, a browser leaves the name's ending alone.
    return { ...view, file: new Blob(pieces, { type: "application/octet-stream" }) };
  } finally {
    end();
  }
}
