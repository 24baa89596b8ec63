// transformers.js, set to fetch everything from the server of this page.

import { env } from "./node_modules/@huggingface/transformers/dist/transformers.min.js";

export * from "./node_modules/@huggingface/transformers/dist/transformers.min.js";

// serve.py puts the bundle at /models/bundle/.
export const BUNDLE = "bundle";

env.allowRemoteModels = false;
env.allowLocalModels = true;
env.localModelPath = "/models/";
env.useBrowserCache = false; // it would keep serving a bundle that has been made again

// The default is a CDN.
const wasm = new URL("node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded", import.meta.url);
env.backends.onnx.wasm.wasmPaths = { mjs: `${wasm}.asyncify.mjs`, wasm: `${wasm}.asyncify.wasm` };
