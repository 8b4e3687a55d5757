import { expect, test } from "vitest";
import { linesOf, marksOf } from "../src/curves";

test("a metric and its validation twin share a colour and an axis", () => {
  const columns = { accuracy: [1], loss: [2], val_accuracy: [3], val_loss: [4], learning_rate: [5] };
  expect(linesOf({ columns, marks: [] }).map(({ name, scale, colour }) => [name, scale, colour])).toEqual([
    ["loss", "loss", 0],
    ["val_loss", "loss", 0],
    ["accuracy", "metric", 1],
    ["val_accuracy", "metric", 1],
  ]);
});

test("edits between the same two epochs share a mark", () => {
  const marks = [5, 5, 7].map((epochs, index) => ({ epochs_before: epochs, title: `edit ${index}` }));
  expect(marksOf({ columns: {}, marks })).toEqual([
    { x: 5.5, titles: ["edit 0", "edit 1"] },
    { x: 7.5, titles: ["edit 2"] },
  ]);
});
