import { expect, test } from "vitest";
import { aligned, valueAt } from "../src/curves";
import { renamed } from "../src/filenames";
import { CONTROL, lookOf, metricsOf, overlaid, PRESENT, runsOf, spread } from "../src/overlays";
import { describeControl } from "../src/text";

const present = { epochs: [1, 2, 3], columns: { accuracy: [0.1, 0.2, 0.3], loss: [9, 8, 7], val_loss: [6, 5, 4] } };
const early = { title: "early", slot: 3, epochs: [1], columns: { loss: [9], learning_rate: [0.1] } };

test("with nothing overlaid there are no runs", () => {
  expect(runsOf(present, [], null)).toEqual([]);
});

test("each run is one line, which has no value past its end", () => {
  const series = overlaid(runsOf(present, [early], { epochs: [1, 2], columns: { loss: [3, 2] } }), "loss");
  expect(series.map(({ name, badge }) => [name, badge])).toEqual([
    ["Now", ""],
    ["Control", "C"],
    ["early", "4"],
  ]);
  expect(aligned(series, false).slice(1)).toEqual([
    [9, 8, 7],
    [3, 2, null],
    [9, null, null],
  ]);
  expect(series.map((each) => valueAt(each, 2))).toEqual([8, 2, null]);
});

test("the first metric is the loss that most runs have, validation first", () => {
  expect(metricsOf(runsOf(present, [early], null))).toEqual(["loss", "val_loss", "accuracy"]);
  expect(metricsOf(runsOf(present, [], present))[0]).toBe("val_loss");
});

test("no two runs share a colour, a dash or a badge", () => {
  const looks = [PRESENT, CONTROL, ...[0, 1, 2, 3, 4, 5].map(lookOf)];
  for (const part of ["colour", "dash", "badge"] as const)
    expect(new Set(looks.map((look) => String(look[part]))).size).toBe(8);
});

test("badges at one point stand side by side", () => {
  const end: [number, number] = [50, 10];
  expect(spread([end, end, [50, 40], end], 10).map(([x]) => x)).toEqual([50, 40, 50, 30]);
});

test("a control run says whether it ended early", () => {
  const said = (state: "idle" | "training", reached: number) =>
    describeControl({ state, reached, epochs: 5, error: null, notes: [] });
  expect([said("training", 2.5), said("idle", 2), said("idle", 5)]).toEqual([
    "epoch 3 of 5",
    "stopped after 2 of 5 epochs",
    "5 epochs",
  ]);
});

test("a file's name keeps what was typed when the format changes", () => {
  expect(renamed("v1.2.weights.h5", ".weights.h5", ".keras")).toBe("v1.2.keras");
  expect(renamed("v1.2", "", ".py")).toBe("v1.2.py");
  expect(renamed("best.KERAS", ".keras", "")).toBe("best");
});
