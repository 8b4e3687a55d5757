import { expect, test } from "vitest";
import { formatSetting, formatShare, parseSetting } from "../src/text";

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
  expect(formatSetting({ class_name: "GlorotUniform", config: { seed: null } })).toBe("GlorotUniform");
  expect(formatSetting({ class_name: "DTypePolicy", config: { name: "float32" } })).toBe("float32");
  expect(formatSetting([null, [1, 2]])).toBe("(None, (1, 2))");
});

test("a share is not rounded to all or none", () => {
  expect([0, 0.001, 0.426, 0.995, 1].map(formatShare)).toEqual(["0%", "1%", "43%", "99%", "100%"]);
});
