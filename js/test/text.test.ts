import { expect, test } from "vitest";
import { formatMetric, formatSetting, formatShare, formatShort, parseSetting } from "../src/text";

test.each([
  ["64", 64],
  [" -3 ", -3],
  [".5", 0.5],
  ["1e-3", 0.001],
  ["relu", "relu"],
  ["'relu'", "relu"],
  ["None", null],
  ["", null],
  ["True", true],
  ["(3, 3)", [3, 3]],
  ["3, 3", [3, 3]],
  ["(8,)", [8]],
  ["(None, 8)", [null, 8]],
  ['"None (really)"', "None (really)"],
  ["<img src=x>", "<img src=x>"],
])("%j is read as %j", (typed, value) => expect(parseSetting(typed)).toEqual(value));

test("Keras objects are shown by name", () => {
  const object = { label: "GlorotUniform", settings: { seed: null }, is_code: false, made_from: "initializers" };
  expect(formatSetting(object)).toBe("GlorotUniform");
  expect(formatSetting({ label: "plain" })).toBe('{"label":"plain"}');
  expect(formatSetting([null, [1, 2]])).toBe("(None, (1, 2))");
});

test("a share is not rounded to all or none", () => {
  expect([0, 0.001, 0.426, 0.995, 1].map(formatShare)).toEqual(["0%", "1%", "43%", "99%", "100%"]);
});

test.each([
  [2003.6, 1998.2, "2003.6", "1998.2"],
  [1234, 1235, "1234", "1235"],
  [0.50001, 0.50004, "0.50001", "0.50004"],
  [4526000, 4527000, "4.526e+6", "4.527e+6"],
  [1.2e-4, 1.24e-4, "1.2e-4", "1.24e-4"],
  [0.12345, 0.12345, "0.123", "0.123"],
])("%d beside %d is %s beside %s", (one, other, ...texts) =>
  expect([formatShort(one, [other]), formatShort(other, [one])]).toEqual(texts),
);

test("a metric shows a small difference, but not one of rounding, and only 1 is 1.000", () => {
  expect([formatMetric(0.9771, [0.9774]), formatMetric(1.8125823, [1.8125821])]).toEqual(["0.9771", "1.813"]);
  expect([0.9996, 1, null].map((value) => formatMetric(value))).toEqual(["0.9996", "1.000", "–"]);
});

test("a list of words is read back as it was", () => {
  const words = ["one, two", "3", "None", 'a "(b)"', "it's"];
  expect(parseSetting(formatSetting(words))).toEqual(words);
});
