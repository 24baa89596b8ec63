// The same source, under the name that makes nvcc and HIP compile it for a GPU.
#include "gpu/whole/runner.cpp"
