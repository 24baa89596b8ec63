"""The fixed terms of the comparison."""

THREADS = 2
ROUNDS = 5
QUIET = 0.05  # the most of the CPUs that other programs may take before a section is flagged
CONVERT_ROUNDS = 3  # at most: each takes minutes

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
ORDINARY_TOKENS = range(256, 49152)  # of their shared vocabulary, past the control tokens

# The models that each section measures.
SECTIONS = {
    "short": ("135M", "360M", "1.7B"),
    "batch": ("1.7B",),
    "long": ("135M", "360M"),
    "overhead": ("135M",),
    "memory": ("135M", "360M", "1.7B"),
    "startup": ("135M",),
    "convert": ("1.7B",),
    "quality": ("135M", "360M", "1.7B"),
}
LONG_PREFILL_MODELS = ("135M",)
INT8_CACHE_MODELS = SECTIONS["long"]
CALIBRATED_MODELS = ("135M", "360M")  # of `quality`

OURS = "modelkiln"
OURS_INT8 = "modelkiln, int8 cache"
OURS_GPTQ = "modelkiln, gptq"
OURS_SIZED = "modelkiln, gptq at IQ4_NL's size"
LLAMA, GENAI, OPENVINO = PEERS = ("llama.cpp", "onnxruntime-genai", "openvino-genai")
# Flash attention is its best setting, except that decode at a long context can be faster without.
LLAMA_NO_FLASH = "llama.cpp, no flash attention"
LLAMA_IQ4 = "llama.cpp, IQ4_NL"  # with an importance matrix: its best file of 4 bits

# Token counts.
PREFILL = 512
LONG = 4096
SHORT_PROMPT = 16
DECODE = 64
WARM_UP_PROMPT, WARM_UP_DECODE = 64, 16
CAPACITY = 8192  # of our engines, and the models' longest context

SEQUENCES = 4
CLIENTS, REQUESTS = 32, 1000  # of a server under load

QUESTION = "What is the capital of France?"
STARTUP_TOKENS = 8

# Quality is scored on the second half of each window.
WINDOWS = 8
WINDOW = 512
SCORED = WINDOW // 2
