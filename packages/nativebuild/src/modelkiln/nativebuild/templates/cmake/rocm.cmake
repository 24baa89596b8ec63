# ROCm. Its .hip and .cu sources are compiled as HIP.

set(default_architectures gfx900 gfx906:xnack- gfx908:xnack- gfx90a:xnack+ gfx90a:xnack- gfx940
  gfx941 gfx942 gfx1010 gfx1012 gfx1030 gfx1100 gfx1101 gfx1102)

set(wanted "")
set(gpu_setting AMDGPU_TARGETS)
foreach(name IN ITEMS MODELKILN_ROCM_ARCHITECTURES CMAKE_HIP_ARCHITECTURES AMDGPU_TARGETS)
  foreach(source IN ITEMS "${${name}}" "$ENV{${name}}")
    if(source AND NOT wanted)
      string(REGEX REPLACE "[ ,]+" ";" wanted "${source}")
      set(gpu_setting ${name})
    endif()
  endforeach()
endforeach()

# CMake wants the clang behind hipcc, with the flags that tell it where ROCm is.
if(NOT CMAKE_HIP_COMPILER)
  execute_process(
    COMMAND "${CMAKE_COMMAND}" -E env HIP_PLATFORM=amd HIPCC_VERBOSE=1
      "${rocm_compiler}" --offload-arch=gfx906 -x hip -E -nogpuinc /dev/null
    OUTPUT_VARIABLE said ERROR_VARIABLE said)
  if(NOT said MATCHES "hipcc-cmd: +\"?([^ \"]+)([^\n]*)")
    message(FATAL_ERROR "${rocm_compiler} does not work. Set CMAKE_HIP_COMPILER to ROCm's clang++, "
      "or leave ROCm out with MODELKILN_BACKENDS.\n${said}")
  endif()
  set(CMAKE_HIP_COMPILER "${CMAKE_MATCH_1}" CACHE FILEPATH "The HIP compiler")
  string(REGEX MATCHALL "--(rocm|hip)(-device-lib)?-path=[^ ]+" paths "${CMAKE_MATCH_2}")
  list(JOIN paths " " CMAKE_HIP_FLAGS_INIT)
endif()
set(CMAKE_HIP_PLATFORM amd)
set(CMAKE_HIP_ARCHITECTURES OFF)  # each kernel has its own
enable_language(HIP)
set(gpu_compiler "${CMAKE_HIP_COMPILER}")

set(roots ${ROCM_PATH} ${CMAKE_HIP_COMPILER_ROCM_ROOT})
find_path(hip_include hip/hip_version.h HINTS ${roots} PATH_SUFFIXES include NO_CACHE REQUIRED)
find_library(amdhip amdhip64 HINTS ${MODELKILN_RUNTIME_DIRS} ${roots} PATH_SUFFIXES lib
  NO_CACHE REQUIRED)
cmake_path(GET amdhip PARENT_PATH gpu_runtime_dirs)
target_link_libraries(gpu-runtime INTERFACE "${amdhip}")
target_include_directories(gpu-runtime SYSTEM INTERFACE "${hip_include}")
target_compile_definitions(gpu-runtime INTERFACE __HIP_PLATFORM_AMD__)

file(STRINGS "${hip_include}/hip/hip_version.h" numbers REGEX "^#define HIP_VERSION_M(AJ|IN)OR ")
list(TRANSFORM numbers REPLACE "#define [A-Z_]+ +" "")
list(POP_FRONT numbers major minor)
set(gpu_version ${major}.${minor})
set(gpu_name rocm_v${major}_${minor})
math(EXPR gpu_priority "2000 + 20 * ${major} + ${minor}")
set(rocm_tag rocm)
set(rocm_definitions ROCM_KERNEL USE_ROCM)

# The driver alone knows the processors, and whether it has their device libraries.
function(modelkiln_compiles_for code result)
  separate_arguments(flags UNIX_COMMAND "${CMAKE_HIP_FLAGS}")
  execute_process(
    COMMAND "${gpu_compiler}" ${flags} "-###" -c -x hip --offload-arch=${code} /dev/null
    OUTPUT_QUIET ERROR_VARIABLE said RESULT_VARIABLE failed)
  set(${result} TRUE PARENT_SCOPE)
  if(failed OR said MATCHES "error: ")
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# A feature that either leaves out, such as xnack, may be on or off.
function(modelkiln_runs_on code device result)
  string(REPLACE ":" ";" built "${code}")
  string(REPLACE ":" ";" found "${device}")
  list(POP_FRONT built built_processor)
  list(POP_FRONT found found_processor)
  string(COMPARE EQUAL ${built_processor} ${found_processor} runs)
  foreach(feature IN LISTS built)
    string(REGEX REPLACE ".$" "" name ${feature})
    if(found MATCHES "${name}" AND NOT feature IN_LIST found)
      set(runs FALSE)
    endif()
  endforeach()
  set(${result} ${runs} PARENT_SCOPE)
endfunction()

if(wanted)
  set(gpu_named TRUE)
  modelkiln_supported(gpu_architectures TRUE ${wanted})
else()
  set(gpu_named FALSE)
  modelkiln_supported(gpu_architectures FALSE ${default_architectures})
  list(JOIN gpu_architectures ", " shown)
  message(NOTICE "AMDGPU_TARGETS is not set, so the default is: ${shown}.")
endif()

include("${MODELKILN_HELPERS}/cuda_names.cmake")
set(cuda_headers "${CMAKE_CURRENT_BINARY_DIR}/cuda_names")
modelkiln_write_cuda_headers("${cuda_headers}" "${hip_include}")

function(modelkiln_configure_gpu_kernel target name)
  modelkiln_kernel_architectures(architectures ${name})
  list(TRANSFORM architectures PREPEND "--offload-arch=")
  list(JOIN architectures " " flags)
  list(FILTER unit_SOURCES INCLUDE REGEX "\\.(cu|hip)$")
  set_source_files_properties(${unit_SOURCES} PROPERTIES LANGUAGE HIP)
  # nvcc includes its run time's header unasked, and sources rely on that.
  set(header hip/hip_runtime.h)
  if(unit_SOURCES MATCHES "\\.cu(;|$)")
    set(header cuda_runtime.h)
    target_include_directories(${target} SYSTEM PRIVATE "${cuda_headers}")
  endif()
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:HIP>:SHELL:${flags} -include ${header} ${unit_DEVICE_FLAGS}>")
  set_target_properties(${MODELKILN_VARIANT_NAME} PROPERTIES LINKER_LANGUAGE CXX)
endfunction()
