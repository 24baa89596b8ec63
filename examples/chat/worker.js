// Holds the model, so that the page stays responsive while it answers.

import { AutoModelForCausalLM, AutoTokenizer, BUNDLE, TextStreamer } from "./runtime.js";

const MAX_TOKENS = 512;

let tokenizer, model;

const requests = {
  async load({ dtype, device }) {
    // Without this feature, an fp16 graph may give wrong answers and no error.
    if (device === "webgpu" && dtype.endsWith("16")) {
      const adapter = await navigator.gpu?.requestAdapter();
      if (!adapter?.features.has("shader-f16")) {
        throw new Error(`${dtype} needs a WebGPU adapter with shader-f16. Use q4, or wasm.`);
      }
    }
    tokenizer = await AutoTokenizer.from_pretrained(BUNDLE);
    if (!tokenizer.chat_template) {
      const template = await fetch(`/models/${BUNDLE}/chat_template.jinja`);
      if (!template.ok) throw new Error("This model has no chat template.");
      tokenizer.chat_template = await template.text();
    }
    model = await AutoModelForCausalLM.from_pretrained(BUNDLE, { dtype, device });
    return {};
  },

  async answer({ messages }) {
    const inputs = tokenizer.apply_chat_template(messages, { add_generation_prompt: true });
    const streamer = new TextStreamer(tokenizer, {
      skip_prompt: true,
      callback_function: (text) => postMessage({ text }),
    });
    const options = { max_new_tokens: MAX_TOKENS, do_sample: false, streamer };
    const whole = await model.generate({ ...inputs, ...options });
    const tokens = whole.dims[1] - inputs.input_ids.dims[1];
    return { tokens, cut: tokens === MAX_TOKENS };
  },
};

onmessage = async ({ data }) => {
  try {
    postMessage({ result: await requests[data.kind](data) });
  } catch (error) {
    postMessage({ error: error.message ?? String(error) });
  }
};
