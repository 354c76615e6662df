// What the tests ask of transformers.js, in Node and in a page. Each task loads a folder with the options that it is
// given and no others, and returns the model with a function that runs it on `given` for `count` tokens.

// When `generate` was given its prompt, and when it chose each token.
export const tokenTimes = [];
const streamer = { put: () => tokenTimes.push(performance.now()), end() {} };

// `count` may also be the settings of `generate` itself.
const greedy = (count) => ({
  do_sample: false,
  streamer,
  ...(Number.isInteger(count) ? { max_new_tokens: count } : count),
});

export function tasksOf(library) {
  const { AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, RawImage, Tensor } = library;
  const ids = (rows) => new Tensor("int64", rows.flat().map(BigInt), [rows.length, rows[0].length]);
  const tensors = (arrays) =>
    Object.fromEntries(
      Object.entries(arrays).map(([name, { type, data, dims }]) => [
        name,
        new Tensor(type, type === "int64" ? data.map(BigInt) : data, dims),
      ]),
    );
  const piped = (kind, use) => async (name, options) => {
    const model = await library.pipeline(kind, name, options);
    return { model, run: (given, count) => use(model, given, count) };
  };

  return {
    texts: piped("text-generation", async (model, texts, count) =>
      (await model(texts, greedy(count))).map(([answer]) => answer.generated_text),
    ),
    chat: piped("text-generation", async (model, content, count) => {
      const [answer] = await model([{ role: "user", content }], greedy(count));
      return answer.generated_text.at(-1).content;
    }),
    text_to_text: piped("text2text-generation", async (model, texts, count) =>
      (await model(texts, greedy(count))).map((answer) => answer.generated_text),
    ),
    translation: piped("translation", async (model, text, count) => {
      const [answer] = await model(text, greedy(count));
      return answer.translation_text;
    }),
    speech: piped("automatic-speech-recognition", async (model, samples, count) => {
      const answer = await model(Float32Array.from(samples), { language: "en", ...greedy(count) });
      return answer.text;
    }),
    embedding: piped("feature-extraction", async (model, texts) =>
      (await model(texts, { pooling: "mean", normalize: true })).tolist(),
    ),

    // `given` is the padded ids and their mask.
    async tokens(name, options) {
      const model = await AutoModelForCausalLM.from_pretrained(name, options);
      const run = async (padded, count) => {
        const [input_ids, attention_mask] = padded.map(ids);
        const tokens = await model.generate({ input_ids, attention_mask, ...greedy(count) });
        return tokens.tolist().map((row) => row.slice(input_ids.dims[1]).map(Number));
      };
      return { model, run };
    },

    // The logits of each step of `generate`, which is made to choose the `forced` tokens. Lossy models stay comparable.
    async logits(name, { kind, ...options }) {
      const model = await library[kind].from_pretrained(name, options);
      const run = async ({ inputs, forced, settings }) => {
        const steps = [];
        const force = (_, logits) => {
          const token = forced[steps.length];
          steps.push(logits.tolist());
          for (const row of logits) row.data.fill(-Infinity)[token] = 0;
          return logits;
        };
        const logits_processor = new library.LogitsProcessorList();
        logits_processor.push(force);
        await model.generate({ ...tensors(inputs), ...greedy(forced.length), ...settings, logits_processor });
        return steps;
      };
      return { model, run };
    },

    // The first output of one forward pass.
    async forward(name, options) {
      const model = await AutoModel.from_pretrained(name, options);
      return { model, run: async (inputs) => Object.values(await model(tensors(inputs)))[0].to("float32").tolist() };
    },

    async image(name, options) {
      const processor = await AutoProcessor.from_pretrained(name);
      const model = await AutoModelForImageTextToText.from_pretrained(name, options);
      const run = async ({ path, question, settings }, count) => {
        const messages = [{ role: "user", content: [{ type: "image" }, { type: "text", text: question }] }];
        const prompt = processor.apply_chat_template(messages, { add_generation_prompt: true });
        const inputs = await processor(prompt, [await RawImage.read(path)], settings);
        const tokens = await model.generate({ ...inputs, ...greedy(count) });
        const answer = tokens.slice(null, [inputs.input_ids.dims[1], null]);
        return processor.batch_decode(answer, { skip_special_tokens: true })[0];
      };
      return { model, run };
    },
  };
}
