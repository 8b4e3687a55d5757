import { expect, test } from "vitest";
import { aligned, ceilingsOf, marksOf, seriesOf, valueAt } from "../src/curves";

test("a metric and its validation twin share a colour and an axis", () => {
  const columns = { accuracy: [1], loss: [2], val_accuracy: [3], val_loss: [4], learning_rate: [5] };
  const series = seriesOf({ epochs: [1], columns, marks: [] }, [["loss", [0.5], [9]]]);
  expect(series.map(({ name, scale, colour }) => [name, scale, colour])).toEqual([
    ["batch loss", "loss", 0],
    ["loss", "loss", 0],
    ["val_loss", "loss", 0],
    ["accuracy", "metric", 1],
    ["val_accuracy", "metric", 1],
  ]);
});

test("each loss of a model's own step has its batches, in its colour and on the axis of losses", () => {
  const series = seriesOf({ epochs: [1], columns: { score: [1], kl: [2], loss_d: [3], val_kl: [4] }, marks: [] }, [
    ["loss_d", [0.5], [9]],
    ["kl", [0.5], [8]],
  ]);
  expect(series.map(({ name, scale, colour }) => [name, scale, colour])).toEqual([
    ["batch loss_d", "loss", 0],
    ["batch kl", "loss", 1],
    ["loss_d", "loss", 0],
    ["kl", "loss", 1],
    ["val_kl", "loss", 1],
    ["score", "metric", 2],
  ]);
});

test("batches and epochs share one x, and a log scale leaves out a loss of zero", () => {
  const series = seriesOf({ epochs: [1, 2], columns: { loss: [4, 0] }, marks: [] }, [["loss", [0.5, 1], [5, 3]]]);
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

const run = (columns: Record<string, number[]>, batches: number[]) =>
  seriesOf({ epochs: [1, 2, 3], columns, marks: [] }, [["loss", batches.map((_, index) => (index + 1) / 2), batches]]);

test("what blew up and came down again does not set the scale, on either axis", () => {
  const series = run({ loss: [5e16, 3, 1], mae: [1e8, 1.5, 0.5] }, [2, 1e17, 500, 1.5, 3, 1]);
  const ceilings = ceilingsOf(series, 1e3);
  expect(ceilings).toEqual({ loss: { top: 3, peak: 1e17 }, metric: { top: 1.5, peak: 1e8 } });
  expect(Math.max(...aligned(series, false, ceilings).slice(1).flat().map(Number))).toBeLessThan(100);
});

test("a last epoch that was wound back is off the scale at once", () =>
  expect(ceilingsOf(run({ loss: [2, 1, 1e17] }, [3, 2, 1, 1, 1e9, 2e17]), 1e3).loss).toEqual({ top: 3, peak: 2e17 }));

test.each([
  ["falls from a high start", [4e6, 10, 1], [5e6, 3e6, 20, 5, 1, 1]],
  ["stays on another level", [1, 2e8, 1e8], [2, 1, 3e8, 2e8, 1e8, 1e8]],
  ["rose at an edit", [0.02, 1.5, 0.02], [0.02, 0.02, 2.3, 1, 0.03, 0.02]],
])("a loss that %s is shown whole", (_, loss, batches) => expect(ceilingsOf(run({ loss }, batches), 1e3)).toEqual({}));
