# Builds one library for each variant. The install step lays out:
#   <folder>/probe/libmodelkiln_probe.so
#   <folder>/<variant>/{<library>, variant.json, for a GPU libmodelkiln_devices.so}
# with a binding, inside the Python package. Each variant is a target and an install component of
# its name, and the rest is `common`.
#
# Each back end's file sets <backend>_variants, _definitions and _tag (its part of a package's
# folder name), and for each variant <variant>_priority, _requires and _flags.

set(MODELKILN_HELPERS "${CMAKE_CURRENT_LIST_DIR}")

if("${CMAKE_BUILD_TYPE}" STREQUAL "")
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
endif()
foreach(language IN ITEMS CXX CUDA HIP)
  if(MODELKILN_BINDING STREQUAL "tvm-ffi")
    set(CMAKE_${language}_STANDARD 20)
  else()
    set(CMAKE_${language}_STANDARD 17)
  endif()
  set(CMAKE_${language}_STANDARD_REQUIRED ON)
  set(CMAKE_${language}_EXTENSIONS OFF)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
endforeach()
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)

# Ask the compiler, since CMAKE_SYSTEM_PROCESSOR is the host's when only CXX names a cross compiler.
include(CheckCXXSymbolExists)
foreach(machine IN ITEMS x86_64 aarch64)
  check_cxx_symbol_exists(__${machine}__ "" MODELKILN_IS_${machine})
  if(MODELKILN_IS_${machine})
    set(MODELKILN_MACHINE ${machine})
    break()
  endif()
endforeach()
if(NOT DEFINED MODELKILN_MACHINE)
  message(FATAL_ERROR "${CMAKE_CXX_COMPILER} compiles for neither x86_64 nor aarch64.")
endif()

# `name` is the file's, less ".so". It is installed in `<folder>/<place>`.
function(modelkiln_add_library target name backend place component)
  add_library(${target} MODULE)
  set(run_path "$ORIGIN" ${${backend}_runtime_dirs})
  set_target_properties(${target} PROPERTIES PREFIX "" OUTPUT_NAME "${name}"
    LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/${place}" INSTALL_RPATH "${run_path}")
  target_link_libraries(${target} PRIVATE ${${backend}_runtime})
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
    # A missing symbol should fail the build, not the load. Sanitizers leave theirs to the program.
    target_link_options(${target} PRIVATE "LINKER:--as-needed"
      "$<$<NOT:$<BOOL:$<TARGET_PROPERTY:MODELKILN_LINKS_LATE>>>:LINKER:--no-undefined>")
  endif()
  install(TARGETS ${target} COMPONENT ${component}
    LIBRARY DESTINATION "${${backend}_root}${MODELKILN_FOLDER}/${place}")
endfunction()

# Makes __FILE__ relative to each of MODELKILN_HIDDEN_FOLDERS, so that a library's bytes do not
# depend on where it was built. Debug information keeps whole paths.
set(MODELKILN_HIDDEN_FOLDERS "${MODELKILN_SOURCE_DIR}")
function(modelkiln_hide_folders target)
  foreach(folder IN LISTS MODELKILN_HIDDEN_FOLDERS)
    set(flag "-fmacro-prefix-map=${folder}/=")
    if(NOT folder MATCHES "[=>]")
      target_compile_options(${target} PRIVATE "$<$<NOT:$<COMPILE_LANGUAGE:CUDA>>:${flag}>")
    endif()
    if(folder MATCHES "^[-+./_A-Za-z0-9]+$")  # nvcc passes it through a shell
      target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=${flag}>")
    endif()
  endforeach()
endfunction()

# Gives `target` the sources, folders and flags that the caller has parsed as unit_*.
function(modelkiln_configure_unit target backend)
  target_sources(${target} PRIVATE ${unit_SOURCES})
  target_include_directories(${target} PRIVATE ${unit_INCLUDE})
  modelkiln_hide_folders(${target})
  if(DEFINED unit_CXX_FLAGS)
    target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:SHELL:${unit_CXX_FLAGS}>")
  endif()
  if(unit_CXX_FLAGS MATCHES "(^| )(-[fq]i?openmp)( |$)")
    target_link_options(${target} PUBLIC ${CMAKE_MATCH_2})
  endif()
  if(DEFINED unit_LINK_FLAGS)
    modelkiln_link_unit(${target} ${backend})
  endif()
endfunction()

# Compiled once for each variant of the back end, if that is being built.
function(modelkiln_add_kernel name backend)
  cmake_parse_arguments(PARSE_ARGV 2 unit ""
    "CXX_FLAGS;DEVICE_FLAGS;CUDA_MINVER;CUTLASS" "SOURCES;INCLUDE;LINK_FLAGS;ARCHITECTURES")
  if(backend STREQUAL "cpu" AND cpu_variants)
    modelkiln_record_features(KERNEL)
  endif()
  foreach(variant IN LISTS ${backend}_variants)
    if(DEFINED unit_CUDA_MINVER AND MODELKILN_TOOLKIT_VERSION VERSION_LESS unit_CUDA_MINVER)
      message(NOTICE "Skipping the kernel ${name}: its cuda-minver is ${unit_CUDA_MINVER}, "
        "and ${CMAKE_CUDA_COMPILER} is ${MODELKILN_TOOLKIT_VERSION}.")
      return()
    endif()
    set(target "${variant}.${name}")
    add_library(${target} OBJECT)
    target_compile_options(${target} PRIVATE ${${variant}_flags})
    target_compile_definitions(${target} PRIVATE "MODELKILN_VARIANT=\"${variant}\"")
    target_link_libraries(${target} PRIVATE ${backend}-settings)
    modelkiln_configure_unit(${target} ${backend})
    if(NOT backend STREQUAL "cpu")
      modelkiln_configure_gpu_kernel(${target} ${name})
    endif()
    target_link_libraries(${variant} PRIVATE ${target})
  endforeach()
endfunction()

function(modelkiln_json_list result)
  list(TRANSFORM ARGN REPLACE "([\\\"])" "\\\\\\1")
  list(TRANSFORM ARGN PREPEND "\"")
  list(TRANSFORM ARGN APPEND "\"")
  list(JOIN ARGN ", " items)
  set(${result} "[${items}]" PARENT_SCOPE)
endfunction()

# Call it after the last kernel is added.
function(modelkiln_describe_variants)
  set(all "")
  foreach(backend IN LISTS MODELKILN_BUILT)
    set(more "")
    if(backend STREQUAL "cpu")
      modelkiln_require_recorded_features()
    else()
      modelkiln_describe_gpu(more)
    endif()
    modelkiln_json_list(runtime_dirs ${${backend}_runtime_dirs})
    foreach(variant IN LISTS ${backend}_variants)
      list(APPEND all ${variant})
      modelkiln_json_list(requires ${${variant}_requires})
      set(description "${CMAKE_CURRENT_BINARY_DIR}/${variant}/variant.json")
      file(GENERATE OUTPUT "${description}" CONTENT "{
  \"format_version\": ${MODELKILN_FORMAT_VERSION},
  \"name\": \"${variant}\",
  \"id\": \"${MODELKILN_ID}\",
  \"machine\": \"${MODELKILN_MACHINE}\",
  \"backend\": \"${backend}\",
  \"binding\": \"${MODELKILN_BINDING}\",
  \"library\": \"$<TARGET_FILE_NAME:${variant}>\",
  \"runtime_dirs\": ${runtime_dirs},${more}
  \"requires\": ${requires},
  \"priority\": ${${variant}_priority}
}
")
      install(FILES "${description}" COMPONENT ${variant}
        DESTINATION "${${backend}_root}${MODELKILN_FOLDER}/${variant}")
    endforeach()
  endforeach()
  file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/variants.txt" "${all}")
endfunction()

add_custom_target(common)
include("${MODELKILN_HELPERS}/linking.cmake" OPTIONAL)
if("cpu" IN_LIST MODELKILN_BUILT)
  include("${MODELKILN_HELPERS}/cpu.cmake")
endif()
if(MODELKILN_GPU)
  include("${MODELKILN_HELPERS}/gpu.cmake")
endif()
foreach(backend IN LISTS MODELKILN_BUILT)
  # What every source of the back end is compiled with.
  add_library(${backend}-settings INTERFACE)
  target_compile_definitions(${backend}-settings INTERFACE ${${backend}_definitions})
  target_link_libraries(${backend}-settings INTERFACE ${MODELKILN_LINK} ${${backend}_runtime})
  set(${backend}_library "lib${MODELKILN_LIBRARY}")
  set(${backend}_root "")
endforeach()
include("${MODELKILN_HELPERS}/python.cmake" OPTIONAL)
if(NOT MODELKILN_BINDING STREQUAL "c")
  include("${MODELKILN_HELPERS}/package.cmake")
endif()

foreach(backend IN LISTS MODELKILN_BUILT)
  foreach(variant IN LISTS ${backend}_variants)
    modelkiln_add_library(${variant} ${${backend}_library} ${backend} ${variant} ${variant})
    target_link_libraries(${variant} PRIVATE ${backend}-settings)
    set_target_properties(${variant} PROPERTIES MODELKILN_LINKS_LATE "${MODELKILN_LINKS_LATE}")
  endforeach()
  if(backend STREQUAL "cpu")
    modelkiln_add_library(probe libmodelkiln_probe cpu probe common)
    target_sources(probe PRIVATE "${MODELKILN_HELPERS}/probe.cpp")
    target_compile_options(probe PRIVATE ${cpu_flags})
    add_dependencies(common probe)
  else()
    set(variant ${${backend}_variants})
    modelkiln_add_library(${variant}-devices libmodelkiln_devices ${backend} ${variant} ${variant})
    target_sources(${variant}-devices PRIVATE "${MODELKILN_HELPERS}/${backend}_devices.cpp")
    add_dependencies(${variant} ${variant}-devices)
  endif()
endforeach()
