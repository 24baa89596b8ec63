# oneAPI. Kernels are SYCL, compiled to SPIR-V that the device's driver finishes at the first launch.

if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "IntelLLVM")
  message(FATAL_ERROR "oneapi needs icpx, but the C++ compiler is ${CMAKE_CXX_COMPILER}.")
endif()
set(MODELKILN_SYCL_TARGETS spir64 CACHE STRING "For -fsycl-targets, such as spir64;intel_gpu_pvc")
string(REPLACE "," ";" targets "${MODELKILN_SYCL_TARGETS}")
set_property(GLOBAL PROPERTY MODELKILN_ARCHITECTURES "${targets}")
list(JOIN targets "," targets)

string(REGEX MATCH "^[0-9]+\\.[0-9]+" gpu_version "${CMAKE_CXX_COMPILER_VERSION}")
set(gpu_name oneapi)
set(gpu_priority 1000)
set(oneapi_tag xpu)
set(oneapi_definitions XPU_KERNEL)

cmake_path(GET CMAKE_CXX_COMPILER PARENT_PATH folder)
find_library(sycl sycl HINTS ${MODELKILN_RUNTIME_DIRS} "${folder}/../lib" NO_CACHE REQUIRED)
cmake_path(GET sycl PARENT_PATH gpu_runtime_dirs)
cmake_path(NORMAL_PATH gpu_runtime_dirs)

# With -g and no -O, icpx does not optimise. An -O of the user's, or the build type's, stands.
string(TOUPPER "${CMAKE_BUILD_TYPE}" type)
if(NOT " ${CMAKE_CXX_FLAGS} ${CMAKE_CXX_FLAGS_${type}}" MATCHES " -O")
  string(APPEND CMAKE_CXX_FLAGS " -O2")
endif()
# Its default is fast maths, which takes it that there is no NaN and no infinity.
add_compile_options(-fp-model=precise)
target_compile_options(gpu-runtime INTERFACE -fsycl "-fsycl-targets=${targets}")
target_link_options(gpu-runtime INTERFACE -fsycl "-fsycl-targets=${targets}")

function(modelkiln_configure_gpu_kernel target name)
  if(DEFINED unit_DEVICE_FLAGS)
    target_compile_options(${target} PRIVATE "SHELL:${unit_DEVICE_FLAGS}")
    # Device code is split at the link.
    string(REGEX MATCHALL "-fsycl-device-code-split[^ ]*" split "${unit_DEVICE_FLAGS}")
    target_link_options(${target} PUBLIC ${split})
  endif()
endfunction()
