"""The passes' default limits."""

CHUNK_SIZE = 2**31 - 1  # what a protobuf holds
# WebGPU's default maxStorageBuffersPerShaderStage and maxStorageBufferBindingSize.
MAX_BUFFERS, MAX_BINDING_SIZE = 8, 128 << 20
FEWEST_BUFFERS = 4  # a Split in two binds its data, its sizes and its results
