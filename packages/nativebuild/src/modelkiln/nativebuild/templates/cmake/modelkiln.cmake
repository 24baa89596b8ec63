# Builds one library for each CPU tier. The install step lays out:
#   <folder>/probe/libmodelkiln_probe.so
#   <folder>/<variant>/{lib<name>.so, variant.json}
#   <Python module>, if there is one

set(MODELKILN_HELPERS "${CMAKE_CURRENT_LIST_DIR}")

if("${CMAKE_BUILD_TYPE}" STREQUAL "")
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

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
include("${MODELKILN_HELPERS}/tiers.cmake")

# Sets `problem` to why the compiler cannot build `tier`, or to nothing. Only successes are cached,
# so a repaired toolchain is noticed.
function(modelkiln_check_tier tier problem)
  set(${problem} "" PARENT_SCOPE)
  set(header "")
  foreach(macro IN LISTS MODELKILN_MACROS)
    if(macro IN_LIST ${tier}_macros)
      string(APPEND header "#ifndef ${macro}\n#error the compiler does not define ${macro}\n")
    else()
      string(APPEND header "#ifdef ${macro}\n#error ${macro} is beyond this tier: check CXXFLAGS\n")
    endif()
    string(APPEND header "#endif\n")
  endforeach()
  file(READ "${MODELKILN_HELPERS}/tier_check.cpp" body)
  string(SHA1 inputs "${header}${body}${${tier}_flags}${CMAKE_CXX_FLAGS}")
  if("${MODELKILN_CHECKED_${tier}}" STREQUAL "${inputs}")
    return()
  endif()

  set(folder "${CMAKE_CURRENT_BINARY_DIR}/checks")
  file(WRITE "${folder}/${tier}.cpp" "${header}${body}")
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  try_compile(MODELKILN_COMPILES "${folder}" "${folder}/${tier}.cpp"
    COMPILE_DEFINITIONS ${${tier}_flags} OUTPUT_VARIABLE output)
  if(MODELKILN_COMPILES)
    set(MODELKILN_CHECKED_${tier} "${inputs}" CACHE INTERNAL "")
    return()
  endif()
  file(WRITE "${folder}/${tier}.log" "${output}")
  string(REGEX MATCH "[Ee]rror: [^\n]*" cause "${output}")
  set(${problem} "${CMAKE_CXX_COMPILER} cannot build it (${cause}). See ${folder}/${tier}.log."
    PARENT_SCOPE)
endfunction()

# Sets `result` to the variants to build. One that was asked for by name is never dropped.
function(modelkiln_select_variants result)
  set(offered "")
  foreach(tier IN LISTS MODELKILN_TIERS)
    if(tier IN_LIST MODELKILN_PROJECT_TIERS)
      list(APPEND offered ${tier})
    endif()
  endforeach()
  string(REPLACE "," ";" named "${MODELKILN_VARIANTS}")
  foreach(name IN LISTS named)
    if(NOT name IN_LIST offered)
      list(JOIN offered ", " offered)
      message(FATAL_ERROR
        "This project has no variant '${name}' for ${MODELKILN_MACHINE}. It has: ${offered}.")
    endif()
  endforeach()

  # The probe and the Python module are baseline code, whichever variants are built.
  modelkiln_check_tier(cpu problem)
  if(NOT "${problem}" STREQUAL "")
    message(FATAL_ERROR "The baseline tier, cpu, is always needed, but ${problem}")
  endif()

  set(selected "")
  foreach(tier IN LISTS offered)
    if("${named}" STREQUAL "" OR tier IN_LIST named)
      modelkiln_check_tier(${tier} problem)
      if("${problem}" STREQUAL "")
        list(APPEND selected ${tier})
      elseif(tier IN_LIST named)
        message(FATAL_ERROR "${tier} was asked for, but ${problem}")
      else()
        message(NOTICE "Skipping ${tier}: ${problem}")
      endif()
    endif()
  endforeach()
  if("${selected}" STREQUAL "")
    message(FATAL_ERROR "None of this project's cpu-tiers can be built for ${MODELKILN_MACHINE}.")
  endif()
  message(STATUS "Variants for ${MODELKILN_MACHINE}: ${selected}")
  file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/variants.txt" "${selected}")
  set(${result} "${selected}" PARENT_SCOPE)
endfunction()

function(modelkiln_add_library target name)
  add_library(${target} MODULE)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME "${name}" LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/${target}")
  # A missing symbol should fail the build, not the load. Sanitizers leave theirs to the program.
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
    target_link_options(${target} PRIVATE "LINKER:--no-undefined" "LINKER:--as-needed")
  endif()
  install(TARGETS ${target} LIBRARY DESTINATION "${MODELKILN_FOLDER}/${target}")
endfunction()

function(modelkiln_add_probe)
  modelkiln_add_library(probe modelkiln_probe)
  target_sources(probe PRIVATE "${MODELKILN_HELPERS}/probe.cpp")
  target_compile_options(probe PRIVATE ${cpu_flags})
endfunction()

function(modelkiln_add_variant variant)
  modelkiln_add_library(${variant} "${MODELKILN_LIBRARY}")
  list(JOIN ${variant}_requires "\", \"" requires)
  set(description "${CMAKE_CURRENT_BINARY_DIR}/${variant}/variant.json")
  file(GENERATE OUTPUT "${description}" CONTENT "{
  \"format_version\": ${MODELKILN_FORMAT_VERSION},
  \"name\": \"${variant}\",
  \"id\": \"${MODELKILN_ID}\",
  \"machine\": \"${MODELKILN_MACHINE}\",
  \"library\": \"$<TARGET_FILE_NAME:${variant}>\",
  \"requires\": [\"${requires}\"],
  \"priority\": ${${variant}_priority}
}
")
  install(FILES "${description}" DESTINATION "${MODELKILN_FOLDER}/${variant}")
endfunction()

function(modelkiln_add_kernel target variant)
  add_library(${target} OBJECT)
  target_compile_options(${target} PRIVATE ${${variant}_flags})
  target_compile_definitions(${target} PRIVATE CPU_KERNEL "MODELKILN_VARIANT=\"${variant}\"")
  target_link_libraries(${variant} PRIVATE ${target})
endfunction()

# Adds the target `python_module`, unless it would be for another machine than the Python at hand.
function(modelkiln_add_python_module name)
  string(REPLACE "arm64" "aarch64" host "${CMAKE_HOST_SYSTEM_PROCESSOR}")
  if(NOT MODELKILN_MACHINE STREQUAL host AND NOT CMAKE_CROSSCOMPILING)
    if(DEFINED SKBUILD)
      message(FATAL_ERROR "${CMAKE_CXX_COMPILER} compiles for ${MODELKILN_MACHINE}, but this wheel "
        "is for ${host}. Unset CXX, or give CMake a toolchain file.")
    endif()
    message(NOTICE "Skipping the Python module ${name}: this Python is not for ${MODELKILN_MACHINE}.")
    return()
  endif()
  find_package(Python COMPONENTS Interpreter Development.Module)
  if(NOT Python_Development.Module_FOUND)
    message(FATAL_ERROR "The module ${name} needs Python's C headers, which were not found. "
      "Install them (python3-dev on Debian and Ubuntu, python3-devel on Fedora).")
  endif()
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(python_module NO_EXTRAS)
  set_target_properties(python_module PROPERTIES
    OUTPUT_NAME "${name}" LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/python_module")
  target_compile_options(python_module PRIVATE ${cpu_flags})
  install(TARGETS python_module LIBRARY DESTINATION .)
endfunction()
