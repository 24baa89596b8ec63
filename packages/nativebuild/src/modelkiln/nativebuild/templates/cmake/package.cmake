# The Python package around a binding. A wheel has one, with every variant. Any other install has
# one for each back end, in the folder that Hugging Face's `kernels` looks for.

add_library(framework INTERFACE)
if(MODELKILN_BINDING STREQUAL "tvm-ffi")
  find_package(Python REQUIRED COMPONENTS Interpreter)
  modelkiln_locate(found tvm_ffi apache-tvm-ffi)
  list(POP_FRONT found folder version)
  string(REGEX REPLACE "^([0-9]+)\\.([0-9]+).*" "tvm-ffi\\1\\2" framework_tag "${version}")
  target_include_directories(framework SYSTEM INTERFACE "${folder}/include")
  list(APPEND MODELKILN_HIDDEN_FOLDERS "${folder}/include")
  if(MODELKILN_MACHINE STREQUAL host)
    target_link_directories(framework INTERFACE "${folder}/lib")
    target_link_libraries(framework INTERFACE tvm_ffi)
  else()
    set(MODELKILN_LINKS_LATE TRUE)  # importing tvm_ffi makes its symbols global
  endif()
else()
  if(MODELKILN_FOREIGN)
    message(FATAL_ERROR "A pybind11 binding needs the headers of a Python for "
      "${MODELKILN_MACHINE}. Give CMake a toolchain file, or bind with tvm-ffi.")
  endif()
  modelkiln_find_pybind11()
  set(framework_tag "pybind11-cp${Python_VERSION_MAJOR}${Python_VERSION_MINOR}")
  target_link_libraries(framework INTERFACE pybind11::module)
  set(MODELKILN_LINKS_LATE TRUE)  # Python's symbols are the interpreter's
endif()

foreach(backend IN LISTS MODELKILN_BUILT)
  string(REPLACE "oneapi" "xpu" ${backend}_type ${backend})
  string(MAKE_C_IDENTIFIER "_${MODELKILN_LIBRARY}_${${backend}_type}_${MODELKILN_ID}"
    ${backend}_library)
  if(NOT DEFINED SKBUILD)
    set(${backend}_root "${framework_tag}-${${backend}_tag}-${MODELKILN_MACHINE}-linux/")
  endif()
  target_link_libraries(${backend}-settings INTERFACE framework)
endforeach()

# Compiled once for each back end. It is baseline code, which every tier can share.
function(modelkiln_add_binding)
  cmake_parse_arguments(PARSE_ARGV 0 unit "" "CXX_FLAGS" "SOURCES;INCLUDE;LINK_FLAGS")
  foreach(backend IN LISTS MODELKILN_BUILT)
    set(target "${backend}.binding")
    if(TARGET ${target})  # a kernel has that name
      string(APPEND target ".")
    endif()
    add_library(${target} OBJECT)
    if(backend STREQUAL "cpu")
      target_compile_options(${target} PRIVATE ${cpu_flags})
      modelkiln_record_features(BINDING)
    endif()
    target_compile_definitions(${target} PRIVATE
      "MODELKILN_MODULE=${${backend}_library}" "TVM_FFI_EXTENSION_NAME=${${backend}_library}")
    target_link_libraries(${target} PRIVATE ${backend}-settings)
    modelkiln_configure_unit(${target} ${backend})
    foreach(variant IN LISTS ${backend}_variants)
      target_link_libraries(${variant} PRIVATE ${target})
    endforeach()
  endforeach()
endfunction()

# Installs the files in `folder` that have one of the extensions after it, _ops.py and the metadata.
function(modelkiln_install_package folder)
  set(patterns "")
  foreach(extension IN LISTS ARGN)
    list(APPEND patterns PATTERN "*.${extension}")
  endforeach()
  set(backends ${MODELKILN_BUILT})
  if(DEFINED SKBUILD AND MODELKILN_GPU)
    set(backends ${MODELKILN_GPU})
  endif()
  foreach(backend IN LISTS backends)
    set(archs "")
    if(backend MATCHES "cuda|rocm")
      get_property(architectures GLOBAL PROPERTY MODELKILN_ARCHITECTURES)
      list(TRANSFORM architectures REPLACE ":.*" "")
      list(REMOVE_DUPLICATES architectures)
      modelkiln_json_list(archs ${architectures})
      string(PREPEND archs ", \"archs\": ")
    endif()
    set(staged "${CMAKE_CURRENT_BINARY_DIR}/package/${backend}")
    file(WRITE "${staged}/metadata.json" "{${${backend}_metadata}, "
      "\"id\": \"${${backend}_library}\", "
      "\"backend\": {\"type\": \"${${backend}_type}\"${archs}}}\n")
    configure_file("${MODELKILN_HELPERS}/_ops.py" "${staged}/_ops.py" @ONLY)
    install(DIRECTORY "${folder}/" DESTINATION "./${${backend}_root}" COMPONENT common
      FILES_MATCHING ${patterns} PATTERN "__pycache__" EXCLUDE PATTERN ".*" EXCLUDE
      REGEX "-ext/${MODELKILN_LIBRARY}/_ops\\.py$" EXCLUDE)
    install(FILES "${staged}/metadata.json" "${staged}/_ops.py"
      DESTINATION "./${${backend}_root}" COMPONENT common)
  endforeach()
endfunction()
