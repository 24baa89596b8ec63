# Finding Python and pybind11, and the module that may stand beside a plain C library.

string(REPLACE "arm64" "aarch64" host "${CMAKE_HOST_SYSTEM_PROCESSOR}")
# True if only CXX says that this is a cross build, so that the Python at hand is the host's.
set(MODELKILN_FOREIGN FALSE)
if(NOT MODELKILN_MACHINE STREQUAL host AND NOT CMAKE_CROSSCOMPILING)
  set(MODELKILN_FOREIGN TRUE)
  if(DEFINED SKBUILD)
    message(FATAL_ERROR "${CMAKE_CXX_COMPILER} compiles for ${MODELKILN_MACHINE}, but this wheel "
      "is for ${host}. Unset CXX, or give CMake a toolchain file.")
  endif()
endif()

# Sets `result` to the folder and the version of an installed package. It is not imported, as
# tvm_ffi would import torch.
function(modelkiln_locate result module distribution)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c
    "import importlib.metadata as m, importlib.util as u
print(u.find_spec('${module}').submodule_search_locations[0], m.version('${distribution}'), sep=';')"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "${Python_EXECUTABLE} lacks ${module}. Run: pip install ${distribution}")
  endif()
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

macro(modelkiln_find_pybind11)
  find_package(Python COMPONENTS Interpreter Development.Module)
  if(NOT Python_Development.Module_FOUND)
    message(FATAL_ERROR "pybind11 needs Python's C headers, which were not found. "
      "Install them (python3-dev on Debian and Ubuntu, python3-devel on Fedora).")
  endif()
  find_package(pybind11 CONFIG QUIET)
  if(NOT pybind11_FOUND)
    modelkiln_locate(found pybind11 pybind11)
    list(GET found 0 folder)
    find_package(pybind11 CONFIG REQUIRED HINTS "${folder}")
  endif()
endmacro()

# It goes with the CPU tiers, unless it would be for another machine than the Python at hand.
function(modelkiln_add_python_module name)
  cmake_parse_arguments(PARSE_ARGV 1 unit "" "CXX_FLAGS" "SOURCES;INCLUDE;LINK;LINK_FLAGS")
  if(NOT "cpu" IN_LIST MODELKILN_BUILT AND "cpu" IN_LIST MODELKILN_PROJECT_BACKENDS)
    return()
  elseif(MODELKILN_FOREIGN)
    message(NOTICE "Skipping the Python module ${name}: this Python is not for ${MODELKILN_MACHINE}.")
    return()
  endif()
  modelkiln_find_pybind11()
  pybind11_add_module(python_module NO_EXTRAS)
  set_target_properties(python_module PROPERTIES
    OUTPUT_NAME "${name}" LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/python_module")
  target_compile_options(python_module PRIVATE ${cpu_flags})
  modelkiln_configure_unit(python_module cpu)
  target_link_libraries(python_module PRIVATE ${unit_LINK})
  add_dependencies(common python_module)
  install(TARGETS python_module COMPONENT common LIBRARY DESTINATION .)
endfunction()
