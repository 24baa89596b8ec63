# The one variant of the GPU back end. That back end's file adds to the target `gpu-runtime` what
# host code needs, sets gpu_version, gpu_name and gpu_runtime_dirs, and defines
# modelkiln_configure_gpu_kernel.

set(MODELKILN_RUNTIME_DIRS "" CACHE STRING "The folders of the vendor's run-time libraries")
add_library(gpu-runtime INTERFACE)
include("${MODELKILN_HELPERS}/architectures.cmake")
include("${MODELKILN_HELPERS}/${MODELKILN_GPU}.cmake")

if(NOT MODELKILN_TOOLKIT_VERSION)
  set(MODELKILN_TOOLKIT_VERSION "${gpu_version}")
endif()
if(NOT MODELKILN_VARIANT_NAME)
  set(MODELKILN_VARIANT_NAME "${gpu_name}")
endif()
if(NOT MODELKILN_RUNTIME_DIRS)
  set(MODELKILN_RUNTIME_DIRS "${gpu_runtime_dirs}")
endif()
string(REGEX REPLACE "^([0-9]+)\\.?([0-9]*).*" "\\1\\2" digits "${MODELKILN_TOOLKIT_VERSION}")
string(APPEND ${MODELKILN_GPU}_tag "${digits}")
set(${MODELKILN_GPU}_variants ${MODELKILN_VARIANT_NAME})
set(${MODELKILN_GPU}_runtime gpu-runtime)
set(${MODELKILN_GPU}_runtime_dirs ${MODELKILN_RUNTIME_DIRS})
set(${MODELKILN_VARIANT_NAME}_priority ${gpu_priority})
if(MODELKILN_GPU STREQUAL "oneapi")
  set(cpu_runtime_dirs ${MODELKILN_RUNTIME_DIRS})  # icpx links its own maths libraries
endif()

# Sets `result` to the members of variant.json that only a GPU variant has.
function(modelkiln_describe_gpu result)
  modelkiln_check_architectures()
  get_property(architectures GLOBAL PROPERTY MODELKILN_ARCHITECTURES)
  modelkiln_json_list(architectures ${architectures})
  set(${result} "
  \"toolkit_version\": \"${MODELKILN_TOOLKIT_VERSION}\",
  \"architectures\": ${architectures},
  \"device_probe\": \"libmodelkiln_devices.so\"," PARENT_SCOPE)
endfunction()
