"""Images in a prompt. NumPy, Pillow and onnxruntime are imported only once there is one."""
