"""What `llama-quantize SOURCE TARGET Q4_0 THREADS` does, through the same library call."""

import ctypes
import os
import sys

import llama_cpp

from benchmarks.method import THREADS

if __name__ == "__main__":
    source, target = map(os.fsencode, sys.argv[1:])
    llama_cpp.llama_backend_init()
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    params.nthread = THREADS
    sys.exit(llama_cpp.llama_model_quantize(source, target, ctypes.byref(params)))
