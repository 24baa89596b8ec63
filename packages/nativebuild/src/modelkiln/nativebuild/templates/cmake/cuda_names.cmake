# Lets a .cu file that is written for CUDA's run time compile as HIP, with no change to its text.

# Writes into `folder` headers under CUDA's names. They include HIP's, and define cudaX for each
# hipX that the HIP in `hip_include` declares.
function(modelkiln_write_cuda_headers folder hip_include)
  set(api "")
  foreach(header IN ITEMS hip_runtime_api.h driver_types.h)
    file(READ "${hip_include}/hip/${header}" text)
    string(APPEND api "${text}")
  endforeach()
  string(REGEX MATCHALL "hip[A-Z][A-Za-z0-9_]*" names "${api}")
  list(REMOVE_DUPLICATES names)
  list(TRANSFORM names REPLACE "^hipDeviceAttribute([A-Z].*)" "#define cudaDevAttr\\1 \\0")
  list(TRANSFORM names REPLACE "^hip(.*)" "#define cuda\\1 \\0")
  list(JOIN names "\n" definitions)
  file(CONFIGURE OUTPUT "${folder}/cuda_runtime.h" @ONLY CONTENT "#pragma once
#include <hip/hip_runtime.h>
@definitions@
#define cudaDeviceProp hipDeviceProp_t
#define cudaDevAttrMultiProcessorCount hipDeviceAttributeMultiprocessorCount
")
  foreach(header IN ITEMS cuda.h cuda_runtime_api.h)
    file(CONFIGURE OUTPUT "${folder}/${header}" CONTENT "#include <cuda_runtime.h>\n")
  endforeach()
  file(CONFIGURE OUTPUT "${folder}/cuda_fp16.h" CONTENT "#include <hip/hip_fp16.h>\n")
  if(EXISTS "${hip_include}/hip/hip_bf16.h")
    file(CONFIGURE OUTPUT "${folder}/cuda_bf16.h" CONTENT "#include <hip/hip_bf16.h>
#define __nv_bfloat16 __hip_bfloat16
#define __nv_bfloat162 __hip_bfloat162
")
  endif()
endfunction()
