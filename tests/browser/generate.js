// Greedy generation by transformers.js, from token ids or chat messages. Images are data URLs.
async ({ dtype, device, tokens, ids, messages, images, processing }) => {
  const js = await import("/runtime.js");

  async function prepare() {
    if (ids) {
      const input_ids = new js.Tensor("int64", ids.map(BigInt), [1, ids.length]);
      return { input_ids, attention_mask: js.ones_like(input_ids) };
    }
    if (!images) {
      const tokenizer = await js.AutoTokenizer.from_pretrained(js.BUNDLE);
      return tokenizer.apply_chat_template(messages, { add_generation_prompt: true });
    }
    const processor = await js.AutoProcessor.from_pretrained(js.BUNDLE);
    const text = processor.apply_chat_template(messages, { add_generation_prompt: true });
    const blobs = await Promise.all(images.map(async (url) => (await fetch(url)).blob()));
    return processor(text, await Promise.all(blobs.map((blob) => js.RawImage.fromBlob(blob))), processing);
  }

  // A list of millions of numbers would take minutes to leave the page.
  function encode({ type, dims, data }) {
    const bytes = new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
    let text = "";
    for (let at = 0; at < bytes.length; at += 1 << 15) {
      text += String.fromCharCode.apply(null, bytes.subarray(at, at + (1 << 15)));
    }
    return { type, dims, base64: btoa(text) };
  }

  const inputs = await prepare();
  const given = Object.entries(inputs).filter(([, value]) => value instanceof js.Tensor);
  const encoded = Object.fromEntries(given.map(([name, value]) => [name, encode(value)]));

  const logits = [];
  const logits_processor = new js.LogitsProcessorList();
  logits_processor.push((_ids, scores) => (logits.push(encode(scores)), scores));

  const kind = images ? js.AutoModelForImageTextToText : js.AutoModelForCausalLM;
  const model = await kind.from_pretrained(js.BUNDLE, { dtype, device });
  const options = { max_new_tokens: tokens, do_sample: false, logits_processor };
  const whole = await model.generate({ ...inputs, ...options });
  const answer = Array.from(whole.data, Number).slice(inputs.input_ids.dims[1]);
  return { inputs: encoded, logits, answer };
}
