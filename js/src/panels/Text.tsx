/** What a model of text predicts, token by token, and how it goes on. */

import type { Text, TextRow } from "../kernel/messages";

const withBreaks = (text: string) => text.replace(/\r?\n/g, "↵").replaceAll("\t", "⇥");

/** A token that stands alone, where a blank could not be told from nothing. */
export const visible = (token: string) => withBreaks(token).replaceAll(" ", "␣");

export function TextView({ text: { rows, note, has_words }, onRow }: { text: Text; onRow: (row: number) => void }) {
  const continued = rows.filter(({ continuation }) => continuation !== null);
  return (
    <>
      {continued.length > 0 && (
        <figure className="regraft-continuations" aria-label="Continuations">
          <figcaption>
            <b>continuation</b> <small>by the likeliest token each time</small>
          </figcaption>
          {continued.map((row) => (
            <Continuation key={row.row} row={row} />
          ))}
        </figure>
      )}
      {note && <p>{note}</p>}
      <ul className="regraft-texts" aria-label="Predicted tokens">
        {rows.map((row) => (
          <li key={row.row}>
            <button
              type="button"
              title={`Sample ${row.row}. Click for its activations.`}
              onClick={() => onRow(row.row)}
            >
              {[...row.context.entries()].map(([at, text]) => (
                <span key={at} className="regraft-text">
                  {withBreaks(text)}
                </span>
              ))}
              <Tokens row={row} />
            </button>
          </li>
        ))}
      </ul>
      {!has_words && <small>These are ids: the model holds no vocabulary of this output's size.</small>}
    </>
  );
}

export function Continuation({ row: { prompt, continuation } }: { row: TextRow }) {
  return (
    <p className="regraft-text">
      {withBreaks(prompt ?? "")}
      <b>{withBreaks(continuation ?? "")}</b>
    </p>
  );
}

/** A column for each position, so that the lines stay in step when they wrap. */
function Tokens({ row: { input, target, predicted, wrong } }: { row: TextRow }) {
  const hasInput = input.length > 0;
  return (
    <span className="regraft-tokens" data-letters={predicted.every((token) => [...token].length === 1)}>
      <small>
        {hasInput && <span>input</span>}
        <span>target</span>
        <span>predicted</span>
      </small>
      {[...predicted.entries()].map(([at, token]) => (
        <span key={at}>
          {hasInput && <i>{withBreaks(input[at] ?? "")}</i>}
          <span>{withBreaks(target[at] ?? "")}</span>
          <b data-wrong={wrong[at]}>{withBreaks(token)}</b>
        </span>
      ))}
    </span>
  );
}
