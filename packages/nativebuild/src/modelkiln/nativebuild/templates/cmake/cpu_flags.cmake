# A project's own -m flags, such as -mavx2 or -march=haswell, come on top of each tier's.
#
# A feature that only some kernels turn on is theirs to check for, as in a project that chooses
# among its kernels when it runs. One that they all turn on, or that the binding does, leaves no
# code to do the checking, so every tier requires it.

# Sets `result` to the features that the caller's unit_CXX_FLAGS turn on beyond the baseline.
function(modelkiln_features_of_flags result)
  set(${result} "" PARENT_SCOPE)
  separate_arguments(flags UNIX_COMMAND "${unit_CXX_FLAGS}")
  list(FILTER flags INCLUDE REGEX "^-m")
  list(FILTER flags EXCLUDE REGEX "^-mllvm")  # its value is a word of its own
  if(NOT flags)
    return()
  endif()
  separate_arguments(given UNIX_COMMAND "${CMAKE_CXX_COMPILER_ARG1} ${CMAKE_CXX_FLAGS}")
  if(CMAKE_CXX_COMPILER_TARGET AND CMAKE_CXX_COMPILER_ID MATCHES "Clang")
    list(APPEND given "--target=${CMAKE_CXX_COMPILER_TARGET}")
  endif()
  # A flag that the compiler refuses is reported when the kernel is compiled.
  execute_process(
    COMMAND "${CMAKE_CXX_COMPILER}" ${given} ${cpu_flags} ${flags} -dM -E -x c++ /dev/null
    OUTPUT_VARIABLE defined ERROR_QUIET)
  set(found "")
  foreach(feature macro IN ZIP_LISTS MODELKILN_FEATURES MODELKILN_MACROS)
    if(defined MATCHES "#define ${macro} " AND NOT feature IN_LIST cpu_requires)
      list(APPEND found ${feature})
    endif()
  endforeach()
  if(flags MATCHES "-m(arch|cpu)=native")
    message(NOTICE "Note: ${CMAKE_MATCH_0} ties every tier to CPUs like this machine's.")
  endif()
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

# `kind` is KERNEL or BINDING.
function(modelkiln_record_features kind)
  modelkiln_features_of_flags(features)
  get_property(any GLOBAL PROPERTY MODELKILN_${kind}_SEEN)
  get_property(shared GLOBAL PROPERTY MODELKILN_${kind}_FEATURES)
  if(any)
    list(JOIN features "|" pattern)
    list(FILTER shared INCLUDE REGEX "^(${pattern})$")
    set(features ${shared})
  endif()
  set_property(GLOBAL PROPERTY MODELKILN_${kind}_SEEN TRUE)
  set_property(GLOBAL PROPERTY MODELKILN_${kind}_FEATURES "${features}")
endfunction()

# Adds to the caller's <variant>_requires. Call it after the last kernel is added.
macro(modelkiln_require_recorded_features)
  get_property(of_kernels GLOBAL PROPERTY MODELKILN_KERNEL_FEATURES)
  get_property(of_binding GLOBAL PROPERTY MODELKILN_BINDING_FEATURES)
  set(everywhere ${of_kernels} ${of_binding})
  if(everywhere)
    list(REMOVE_DUPLICATES everywhere)
    foreach(variant IN LISTS cpu_variants)
      list(APPEND ${variant}_requires ${everywhere})
      list(REMOVE_DUPLICATES ${variant}_requires)
    endforeach()
    list(JOIN everywhere ", " shown)
    message(NOTICE "Note: because of cxx-flags, every CPU tier needs ${shown}. Without its -m "
      "flags, the project would run on older CPUs too.")
  endif()
endmacro()
