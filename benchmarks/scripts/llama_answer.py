"""GGUF: what `modelkiln generate` does, as a user of llama-cpp-python would write it."""

import sys

from llama_cpp import Llama

from benchmarks.method import QUESTION, STARTUP_TOKENS, THREADS

if __name__ == "__main__":
    model = Llama(
        sys.argv[1], n_threads=THREADS, n_threads_batch=THREADS, flash_attn=True, verbose=False
    )
    messages = [{"role": "user", "content": QUESTION}]
    for chunk in model.create_chat_completion(
        messages, max_tokens=STARTUP_TOKENS, temperature=0.0, stream=True
    ):
        print(chunk["choices"][0]["delta"].get("content", ""), end="", flush=True)
