# Which architectures each CUDA or ROCm kernel is compiled for. The back end's file sets:
#   gpu_compiler, gpu_setting    for messages: the compiler, and the variable that names targets
#   gpu_architectures            the targets
#   gpu_named                    true if the user named them, and then none is dropped
# MODELKILN_UNNAMED_ARCHITECTURES says that the targets, though given, are only a default.
# That file also defines modelkiln_compiles_for(<code> <result>) and
# modelkiln_runs_on(<code> <device> <result>).

# Sets `result` to the architectures after `required` that the compiler takes.
function(modelkiln_supported result required)
  set(kept "")
  foreach(code IN LISTS ARGN)
    modelkiln_compiles_for(${code} possible)
    if(possible)
      list(APPEND kept ${code})
    elseif(required)
      message(FATAL_ERROR "${gpu_compiler} (${gpu_version}) cannot compile for ${code}. "
        "Take it out of ${gpu_setting}, or use another version of the toolkit.")
    else()
      message(NOTICE "Skipping ${code}: ${gpu_compiler} (${gpu_version}) cannot compile for it.")
    endif()
  endforeach()
  set(${result} "${kept}" PARENT_SCOPE)
endfunction()

# Sets `result` for the kernel `name`, whose own list is unit_ARCHITECTURES.
function(modelkiln_kernel_architectures result name)
  set(chosen "")
  if(DEFINED MODELKILN_ARCHITECTURES_${name})
    set(chosen ${MODELKILN_ARCHITECTURES_${name}})
  elseif(NOT DEFINED unit_ARCHITECTURES)
    set(chosen ${gpu_architectures})
  else()
    modelkiln_supported(own FALSE ${unit_ARCHITECTURES})
    list(SORT own COMPARE NATURAL)
    foreach(device IN LISTS gpu_architectures)
      set(best "")
      foreach(code IN LISTS own)
        modelkiln_runs_on(${code} ${device} runs)
        if(runs AND gpu_named)
          if(MODELKILN_GPU STREQUAL "cuda")
            set(best "")  # only the newest of those that run
          endif()
          list(APPEND best ${code})
        endif()
      endforeach()
      if(gpu_named AND "${best}" STREQUAL "")
        message(NOTICE "Skipping ${device} for the kernel ${name}: build.toml has no such target.")
      elseif(MODELKILN_GPU STREQUAL "cuda" AND gpu_named AND NOT MODELKILN_UNNAMED_ARCHITECTURES)
        # The kernel suits that device, so it gets the very code that was named. Code with a
        # suffix, such as 9.0a, is what the kernel needs, and stays.
        if(NOT best MATCHES "[af]" AND NOT best STREQUAL "${device}+PTX")
          set(best ${device})
        endif()
      endif()
      list(APPEND chosen ${best})
    endforeach()
    # A kernel for other devices is still called by the binding, so it must be linked.
    if("${chosen}" STREQUAL "")
      set(chosen ${own})
    endif()
  endif()
  if("${chosen}" STREQUAL "")
    message(FATAL_ERROR "${gpu_compiler} (${gpu_version}) can compile the kernel ${name} for none "
      "of its architectures. Change them in build.toml, or use another version of the toolkit.")
  endif()
  list(REMOVE_DUPLICATES chosen)
  message(STATUS "Architectures of ${name}: ${chosen}")
  get_property(all GLOBAL PROPERTY MODELKILN_ARCHITECTURES)
  list(APPEND all ${chosen})
  list(REMOVE_DUPLICATES all)
  set_property(GLOBAL PROPERTY MODELKILN_ARCHITECTURES "${all}")
  set(${result} "${chosen}" PARENT_SCOPE)
endfunction()

# Fails if no kernel has code for an architecture that the user named.
function(modelkiln_check_architectures)
  get_property(built GLOBAL PROPERTY MODELKILN_ARCHITECTURES)
  if(NOT gpu_named OR "${built}" STREQUAL "")
    return()
  endif()
  foreach(device IN LISTS gpu_architectures)
    foreach(code IN LISTS built)
      modelkiln_runs_on(${code} ${device} runs)
      if(runs)
        break()
      endif()
    endforeach()
    if(NOT runs)
      message(FATAL_ERROR "${device} is in ${gpu_setting}, but no kernel's list in build.toml has "
        "an architecture that runs on it. Add it there, or take it out.")
    endif()
  endforeach()
endfunction()
