// Greedy generation with transformers.js, for consumers.py.
const { packages, parent, name, dtype, count, texts, padded } = JSON.parse(process.argv[2]);
const { AutoModelForCausalLM, Tensor, env, pipeline } = require(
  require.resolve("@huggingface/transformers", { paths: [packages] }),
);
env.localModelPath = parent;
env.allowRemoteModels = false;

async function generate() {
  const options = { max_new_tokens: count, do_sample: false };
  if (texts) {
    const generator = await pipeline("text-generation", name, { dtype });
    return (await generator(texts, options)).map(([answer]) => answer.generated_text);
  }
  const model = await AutoModelForCausalLM.from_pretrained(name, { dtype });
  const [input_ids, attention_mask] = padded.map(
    (rows) => new Tensor("int64", rows.flat().map(BigInt), [rows.length, rows[0].length]),
  );
  const tokens = await model.generate({ input_ids, attention_mask, ...options });
  return tokens.tolist().map((row) => row.slice(input_ids.dims[1]).map(Number));
}

generate().then((result) => console.log(JSON.stringify(result)));
