"""modelkiln measured beside llama.cpp, onnxruntime-genai and OpenVINO GenAI in one run."""
