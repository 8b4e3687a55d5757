import { expect, test } from "vitest";
import { aligned, marksOf, seriesOf, valueAt } from "../src/curves";

test("a metric and its validation twin share a colour and an axis", () => {
  const columns = { accuracy: [1], loss: [2], val_accuracy: [3], val_loss: [4], learning_rate: [5] };
  const series = seriesOf({ epochs: [1], columns, marks: [] }, [[0.5], [9]]);
  expect(series.map(({ name, scale, colour }) => [name, scale, colour])).toEqual([
    ["batch loss", "loss", 0],
    ["loss", "loss", 0],
    ["val_loss", "loss", 0],
    ["accuracy", "metric", 1],
    ["val_accuracy", "metric", 1],
  ]);
});

test("batches and epochs share one x, and a log scale leaves out a loss of zero", () => {
  const series = seriesOf({ epochs: [1, 2], columns: { loss: [4, 0] }, marks: [] }, [
    [0.5, 1],
    [5, 3],
  ]);
  expect(aligned(series, false)).toEqual([
    [0.5, 1, 2],
    [5, 3, null],
    [null, 4, 0],
  ]);
  expect(aligned(series, true)[2]).toEqual([null, 4, null]);
  expect(series.map((each) => [valueAt(each, 0.6), valueAt(each, null)])).toEqual([
    [5, 3],
    [4, 0],
  ]);
});

test("edits that are close together share a mark", () => {
  const marks = [5, 5.1, 7].map((at, index) => ({ at, title: `edit ${index}` }));
  expect(marksOf({ epochs: [], columns: {}, marks }, 0.2)).toEqual([
    { at: 5, titles: ["edit 0", "edit 1"] },
    { at: 7, titles: ["edit 2"] },
  ]);
});
