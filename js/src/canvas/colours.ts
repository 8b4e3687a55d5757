/** A colour for each kind of layer. */

import type { Item } from "../graph/groups";

const KINDS: [RegExp, string][] = [
  [/^InputLayer$/, "#7d8590"],
  [/LSTM|GRU|RNN|Bidirectional/, "#0f9d9d"],
  [/Attention/, "#b44fc4"],
  [/Conv/, "#5a5fe0"],
  [/Dense|Embedding/, "#1a82e2"],
  [/Norm/, "#1e9e5a"],
  [/Pool/, "#3f9bb5"],
  [/Activation|ReLU|Relu|ELU|Softmax/, "#d6455d"],
  [/Dropout|Noise|Random/, "#c79100"],
  [/^(Add|Subtract|Multiply|Average|Maximum|Minimum|Concatenate|Dot)$/, "#e8710a"],
];

export function colourOf({ layer, kind }: Item): string {
  if (kind === "output" || kind === "step") return "#7d8590";
  return kind === "layer" ? (KINDS.find(([pattern]) => pattern.test(layer?.type ?? ""))?.[1] ?? "#9a8570") : "#8a6fd1";
}
