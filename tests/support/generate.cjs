// Greedy generation with transformers.js, for consumers.py. The request, on standard input, names one of the tasks.
const { packages, parent, name, dtype, count, task, given } = JSON.parse(require("node:fs").readFileSync(0, "utf8"));
const library = require(require.resolve("@huggingface/transformers", { paths: [packages] }));
const { AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, RawImage, Tensor, env, pipeline } = library;
env.localModelPath = parent;
env.allowRemoteModels = false;

const loading = { dtype };
const greedy = { max_new_tokens: count, do_sample: false };

const tasks = {
  async texts(texts) {
    const generator = await pipeline("text-generation", name, loading);
    return (await generator(texts, greedy)).map(([answer]) => answer.generated_text);
  },

  async tokens(padded) {
    const model = await AutoModelForCausalLM.from_pretrained(name, loading);
    const [input_ids, attention_mask] = padded.map(
      (rows) => new Tensor("int64", rows.flat().map(BigInt), [rows.length, rows[0].length]),
    );
    const tokens = await model.generate({ input_ids, attention_mask, ...greedy });
    return tokens.tolist().map((row) => row.slice(input_ids.dims[1]).map(Number));
  },

  async text_to_text(texts) {
    const generator = await pipeline("text2text-generation", name, loading);
    return (await generator(texts, greedy)).map((answer) => answer.generated_text);
  },

  async speech(samples) {
    const listener = await pipeline("automatic-speech-recognition", name, loading);
    return (await listener(Float32Array.from(samples), { language: "en", ...greedy })).text;
  },

  async image({ path, question }) {
    const processor = await AutoProcessor.from_pretrained(name);
    const model = await AutoModelForImageTextToText.from_pretrained(name, loading);
    const messages = [{ role: "user", content: [{ type: "image" }, { type: "text", text: question }] }];
    const prompt = processor.apply_chat_template(messages, { add_generation_prompt: true });
    const inputs = await processor(prompt, [await RawImage.read(path)]);
    const tokens = await model.generate({ ...inputs, ...greedy });
    const answer = tokens.slice(null, [inputs.input_ids.dims[1], null]);
    return processor.batch_decode(answer, { skip_special_tokens: true })[0];
  },
};

tasks[task](given).then((result) => console.log(JSON.stringify(result)));
