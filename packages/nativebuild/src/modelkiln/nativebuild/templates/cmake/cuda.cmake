# CUDA. Architectures are spelled as in build.toml: 8.6, 9.0a, 12.0+PTX.

set(default_architectures 6.1 7.0 7.5 8.0 8.6 8.9 9.0 10.0 12.0)

set(gpu_setting MODELKILN_CUDA_ARCHITECTURES)
set(wanted "${MODELKILN_CUDA_ARCHITECTURES}")
if("${wanted}" STREQUAL "")
  set(gpu_setting CMAKE_CUDA_ARCHITECTURES)
  foreach(source IN ITEMS "$ENV{CUDAARCHS}" "$ENV{CMAKE_CUDA_ARCHITECTURES}"
      "$CACHE{CMAKE_CUDA_ARCHITECTURES}")
    if(source)
      set(wanted "${source}")
    endif()
  endforeach()
endif()
string(REGEX REPLACE "[ ,]+" ";" wanted "${wanted}")
list(TRANSFORM wanted REPLACE "^([0-9]+)([0-9][af]?)-real$" "\\1.\\2")
list(TRANSFORM wanted REPLACE "^([0-9]+)([0-9][af]?)(-virtual)?$" "\\1.\\2+PTX")
if(wanted STREQUAL "native")
  set(wanted "")
  set(needs_device TRUE)
endif()
foreach(code IN LISTS wanted)
  if(NOT code MATCHES "^[0-9]+\\.[0-9][af]?(\\+PTX)?$")
    message(FATAL_ERROR "${gpu_setting} has '${code}'. Give such as 8.6, 9.0+PTX, 86 or native.")
  endif()
endforeach()

set(CMAKE_CUDA_COMPILER "${cuda_compiler}")
if(NOT DEFINED CMAKE_CUDA_HOST_COMPILER AND NOT DEFINED ENV{CUDAHOSTCXX})
  set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF)  # each kernel has its own
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)
set(gpu_compiler "${CMAKE_CUDA_COMPILER}")
string(REGEX MATCH "^([0-9]+)\\.[0-9]+" gpu_version "${CMAKE_CUDA_COMPILER_VERSION}")
set(cuda_major ${CMAKE_MATCH_1})
set(gpu_name cuda_v${cuda_major})
math(EXPR gpu_priority "3000 + ${cuda_major}")
set(cuda_tag cu)
set(cuda_definitions CUDA_KERNEL)

set(remedy "Set CUDACXX to another nvcc, or leave CUDA out with MODELKILN_BACKENDS.")
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS "${MODELKILN_CUDA_MINVER}")
  message(FATAL_ERROR "${gpu_compiler} is CUDA ${gpu_version}, and this project's minver is "
    "${MODELKILN_CUDA_MINVER}. ${remedy}")
endif()
# A maxver of 12.8 admits 12.8.93, and one of 12 admits 12.9.
if(DEFINED MODELKILN_CUDA_MAXVER
    AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER "${MODELKILN_CUDA_MAXVER}.99999")
  message(FATAL_ERROR "${gpu_compiler} is CUDA ${gpu_version}, and this project's maxver is "
    "${MODELKILN_CUDA_MAXVER}. ${remedy}")
endif()

find_library(cudart NAMES cudart "libcudart.so.${cuda_major}" NAMES_PER_DIR NO_CACHE REQUIRED
  HINTS ${MODELKILN_RUNTIME_DIRS} ENV CUDART_LIB_DIR ENV CUDA_LIB_DIR
    ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} "${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}/lib")
cmake_path(GET cudart PARENT_PATH gpu_runtime_dirs)
target_link_libraries(gpu-runtime INTERFACE "${cudart}")
target_include_directories(gpu-runtime SYSTEM INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

execute_process(COMMAND "${gpu_compiler}" --list-gpu-code OUTPUT_VARIABLE nvcc_targets)

function(modelkiln_compiles_for code result)
  string(REGEX REPLACE "^([0-9]+)\\.([0-9]).*" "sm_\\1\\2\n" line "${code}")
  string(REGEX MATCH "${line}" found "${nvcc_targets}")
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

# Machine code runs on later minor versions, and PTX on anything later. `a` code on neither.
function(modelkiln_runs_on code device result)
  string(REGEX MATCH "^([0-9]+)\\.[0-9]" built "${code}")
  set(major ${CMAKE_MATCH_1})
  string(REGEX MATCH "^[0-9]+\\.[0-9]" found "${device}")
  set(${result} FALSE PARENT_SCOPE)
  if(built VERSION_EQUAL found OR (built VERSION_LESS found AND NOT code MATCHES "a"
      AND (found MATCHES "^${major}\\." OR code MATCHES "[0-9]\\+PTX")))
    set(${result} TRUE PARENT_SCOPE)
  endif()
endfunction()

set(gpu_named TRUE)
if("${wanted}" STREQUAL "")
  set(gpu_named FALSE)
  if(NOT CMAKE_CROSSCOMPILING)
    try_run(probe_status probe_compiles "${CMAKE_CURRENT_BINARY_DIR}/checks"
      "${MODELKILN_HELPERS}/cuda_capability.cpp" LINK_LIBRARIES ${CMAKE_DL_LIBS}
      RUN_OUTPUT_VARIABLE report)
    string(REGEX MATCHALL "capability [0-9]+\\.[0-9]" wanted "${report}")
    list(TRANSFORM wanted REPLACE "capability " "")
    list(REMOVE_DUPLICATES wanted)
  endif()
  if(wanted)
    message(STATUS "This machine's CUDA capabilities: ${wanted}")
  elseif(needs_device)
    message(FATAL_ERROR "${gpu_setting} is native, but no CUDA device was found. ${report}")
  endif()
endif()
modelkiln_supported(gpu_architectures ${gpu_named} ${wanted})
if("${gpu_architectures}" STREQUAL "")
  modelkiln_supported(gpu_architectures FALSE ${default_architectures})
  list(TRANSFORM gpu_architectures APPEND "+PTX" AT -1)  # for devices newer than nvcc
  list(JOIN gpu_architectures ", " shown)
  message(NOTICE "No CUDA device that nvcc knows was found, so the default is: ${shown}.")
endif()

function(modelkiln_configure_gpu_kernel target name)
  modelkiln_kernel_architectures(architectures ${name})
  set(flags "--objdir-as-tempdir ")  # or a file name with the process id ends up in the library
  foreach(code IN LISTS architectures)
    string(REGEX REPLACE "\\.|\\+PTX" "" number "${code}")
    string(APPEND flags "-gencode=arch=compute_${number},code=sm_${number} ")
    if(code MATCHES "PTX")
      string(APPEND flags "-gencode=arch=compute_${number},code=compute_${number} ")
    endif()
  endforeach()
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:SHELL:${flags}${unit_DEVICE_FLAGS}>")
  if(DEFINED unit_CUTLASS)
    modelkiln_use_cutlass(${target} ${name})
  endif()
endfunction()

function(modelkiln_use_cutlass target name)
  find_path(folder cutlass/cutlass.h HINTS ${CUTLASS_PATH} ENV CUTLASS_PATH
    PATH_SUFFIXES include NO_CACHE)
  set(version 0)
  if(EXISTS "${folder}/cutlass/version.h")
    file(STRINGS "${folder}/cutlass/version.h" lines REGEX "^#define CUTLASS_M(AJ|IN)OR ")
    string(REGEX REPLACE "#define CUTLASS_M[A-Z]+ +" "" version "${lines}")
    list(JOIN version "." version)
  elseif(folder)
    set(version 3.4)  # at most, as later releases have a version.h
  endif()
  if(version VERSION_LESS unit_CUTLASS)
    message(FATAL_ERROR "The kernel ${name} needs CUTLASS ${unit_CUTLASS} or later, which was not "
      "found. Set CUTLASS_PATH to a checkout of it.")
  endif()
  target_include_directories(${target} SYSTEM PRIVATE "${folder}" "${folder}/../tools/util/include")
endfunction()
