"""SOURCE TARGET [IMPORTANCE]: what `llama-quantize` does, through the same library call.

The format is Q4_0, or with the importance matrix that llama_importance wrote, IQ4_NL.
"""

import ctypes
import os
import sys

import llama_cpp
import numpy as np

from benchmarks.method import THREADS

if __name__ == "__main__":
    source, target = map(os.fsencode, sys.argv[1:3])
    llama_cpp.llama_backend_init()
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
    params.nthread = THREADS
    if sys.argv[3:]:
        importance, floats = dict(np.load(sys.argv[3])), ctypes.POINTER(ctypes.c_float)
        entries = [
            (name.encode(), power.ctypes.data_as(floats), power.size)
            for name, power in importance.items()
        ]
        # An entry with no name ends the list.
        params.imatrix = (llama_cpp.llama_model_imatrix_data * (len(entries) + 1))(*entries)
        params.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_IQ4_NL
    sys.exit(llama_cpp.llama_model_quantize(source, target, ctypes.byref(params)))
