// Runs a packed classifier with onnxruntime-node. It reads rows of token ids as JSON:
//   echo '[[101, 2204, 102]]' | node packed.js FOLDER
const fs = require("node:fs");
const ort = require("onnxruntime-node");

async function answer(session, rows) {
  const width = Math.max(...rows.map((row) => row.length));
  const padded = (value) => {
    const flat = rows.flatMap((row) => Array.from({ length: width }, (_, at) => value(row[at])));
    return new ort.Tensor("int64", BigInt64Array.from(flat, BigInt), [rows.length, width]);
  };
  const { logits, exit_layer } = await session.run({
    input_ids: padded((id) => id ?? 0),
    attention_mask: padded((id) => (id === undefined ? 0 : 1)),
  });
  const labels = logits.dims[1];
  return rows.map((_, row) => ({
    logits: Array.from(logits.data.slice(row * labels, (row + 1) * labels)),
    exit_layer: Number(exit_layer.data[row]),
  }));
}

// The certificate holds only where the model computes what it did when it was packed.
async function replay(session, canaries) {
  const found = await answer(session, canaries.map((each) => each.input_ids));
  const near = (a, b) => Math.abs(a - b) <= 1e-3 * (1 + Math.abs(b));
  const same = (each, row) => each.output.every((x, at) => near(found[row].logits[at], x));
  if (!canaries.every(same)) throw new Error("the canaries give other outputs here");
}

async function main() {
  const folder = process.argv[2];
  const session = await ort.InferenceSession.create(`${folder}/model.onnx`);
  await replay(session, JSON.parse(fs.readFileSync(`${folder}/canaries.json`, "utf8")));
  const rows = JSON.parse(fs.readFileSync(0, "utf8"));
  const answers = [];
  for (let at = 0; at < rows.length; at += 32) {
    answers.push(...(await answer(session, rows.slice(at, at + 32))));
  }
  console.log(JSON.stringify(answers));
}

main();
