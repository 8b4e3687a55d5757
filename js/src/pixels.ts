/** From the kernel's pictures to coloured pixels. Zero is clear, so the same colours suit both themes. */

import type { Boundary, Picture } from "./kernel/messages";

const COLOURS = [
  "#e8710a",
  "#1a82e2",
  "#1e9e5a",
  "#a457d6",
  "#d6455d",
  "#12a4af",
  "#b8960c",
  "#d862b4",
  "#7d8590",
  "#9a6a45",
];
const RGB = COLOURS.map((hex) => [1, 3, 5].map((start) => Number.parseInt(hex.slice(start, start + 2), 16)));
const [NEGATIVE = [], POSITIVE = []] = RGB;
/** In a weight, where clear would look like a small value, or like the edge of the picture. */
const EXACT_ZERO = [112, 117, 122, 255];

export const colourFor = (index: number) => COLOURS[index % COLOURS.length] as string;

export const bytesOf = (base64: string) => Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));

function painted(count: number, paint: (cell: number) => number[]): Uint8ClampedArray<ArrayBuffer> {
  const pixels = new Uint8ClampedArray(4 * count);
  for (let cell = 0; cell < count; cell++) pixels.set(paint(cell), 4 * cell);
  return pixels;
}

/** From orange at -1 through clear to blue at 1. */
export const diverging = (value: number) => [...(value < 0 ? NEGATIVE : POSITIVE), 255 * Math.abs(value) ** 0.8];

export function pixelsOf({ data, width, height, channels, low, marks_zeros: marksZeros }: Picture) {
  const [bytes, zero] = [bytesOf(data), low < 0 ? 128 : 1];
  return painted(width * height, (cell) => {
    if (channels === 3) return [...bytes.subarray(3 * cell, 3 * cell + 3), 255];
    const byte = bytes[cell] ?? 0;
    if (marksZeros && byte === zero) return EXACT_ZERO;
    return byte === 0 ? [128, 128, 128, 70] : diverging(low < 0 ? (byte - 128) / 127 : (byte - 1) / 254);
  });
}

/** Each class in its colour, paler where the model is unsure. */
export function boundaryPixels({ picture, labels, classes }: Boundary) {
  const [bytes, winners] = [bytesOf(picture.data), bytesOf(labels ?? "")];
  return painted(picture.width * picture.height, (cell) => {
    const share = ((bytes[cell] ?? 1) - 1) / 254;
    if (classes === 0) return diverging(2 * share - 1).map((part, index) => (index === 3 ? 0.6 * part : part));
    const sureness = Math.max(0, (share - 1 / classes) / (1 - 1 / classes));
    return [...(RGB[(winners[cell] ?? 0) % RGB.length] ?? []), 10 + 105 * sureness];
  });
}

/** Class 0 is clear, since it is mostly the background, and what has no class is grey. */
export function maskPixels({ data, width, height }: Picture) {
  const bytes = bytesOf(data);
  return painted(width * height, (cell) => {
    const name = (bytes[cell] ?? 0) - 1;
    return name < 0 ? [128, 128, 128, 110] : [...(RGB[name % RGB.length] ?? []), name ? 255 : 0];
  });
}
