// Runs the real TensorFlow.js for the Python tests: `node tfjs.mjs jobs.json answers.json`. See tests/tfjs.py.
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import * as tf from "@tensorflow/tfjs";

const bufferOf = (bytes) => bytes.buffer.slice(bytes.byteOffset, bytes.byteOffset + bytes.byteLength);

// Only fetching is replaced, so the manifest and the shards are read as in a browser.
function load(path) {
  const fetchFunc = async (url) => new Response(readFileSync(join(dirname(path), url)));
  return tf.loadLayersModel(tf.io.http("model.json", { fetchFunc, weightPathPrefix: "./" }));
}

// The files that `model.save("file://…")` writes, which needs a native package.
function save(model, path) {
  const handler = tf.io.withSaveHandler(async ({ weightData, weightSpecs, ...rest }) => {
    const weightsManifest = [{ paths: ["weights.bin"], weights: weightSpecs }];
    mkdirSync(dirname(path), { recursive: true });
    writeFileSync(path, JSON.stringify({ ...rest, weightsManifest }));
    writeFileSync(join(dirname(path), "weights.bin"), Buffer.from(tf.io.CompositeArrayBuffer.join(weightData)));
    return {};
  });
  return model.save(handler, { includeOptimizer: true });
}

// As after training: a bias of zero or a variance of one would hide a weight that has gone to the wrong place.
function scramble(model) {
  for (const [seed, weight] of model.weights.entries()) {
    const noise = tf.randomUniform(weight.shape, -0.4, 0.4, "float32", seed + 1);
    weight.write(weight.shape.length < 2 ? weight.read().add(noise) : noise);
  }
}

async function build(source, path) {
  const model = await new Function("tf", source)(tf);
  scramble(model);
  await save(model, path);
  return model;
}

function decode({ shape, dtype, data }) {
  const Values = dtype === "int32" ? Int32Array : Float32Array;
  return tf.tensor(new Values(bufferOf(Buffer.from(data, "base64"))), shape, dtype);
}

const encode = (tensor) => ({
  shape: tensor.shape,
  data: Buffer.from(Float32Array.from(tensor.dataSync()).buffer).toString("base64"),
});

async function answer({ path, source, inputs }) {
  try {
    const model = await (source ? build(source, path) : load(path));
    const tensors = inputs.map(decode);
    return { outputs: [model.predict(tensors.length === 1 ? tensors[0] : tensors)].flat().map(encode) };
  } catch (error) {
    return { error: String(error) };
  }
}

tf.enableProdMode();
await tf.setBackend("cpu");
const answers = [];
for (const job of JSON.parse(readFileSync(process.argv[2], "utf8"))) {
  answers.push(await answer(job));
}
writeFileSync(process.argv[3], JSON.stringify(answers));
