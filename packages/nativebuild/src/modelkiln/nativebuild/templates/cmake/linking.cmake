# Links the caller's unit_LINK_FLAGS, the -l, -L and -Wl, among its flags, with `target`. A library
# is looked up here so that the build follows changes to it, and its folder joins the run path.
function(modelkiln_link_unit target backend)
  set(folders "")
  foreach(flag IN LISTS unit_LINK_FLAGS)
    if(flag MATCHES "^-L(.+)")
      set(folder "${CMAKE_MATCH_1}")
      cmake_path(ABSOLUTE_PATH folder BASE_DIRECTORY "${MODELKILN_SOURCE_DIR}" NORMALIZE)
      list(APPEND folders "${folder}")
    endif()
  endforeach()
  target_link_directories(${target} PUBLIC ${folders})
  # A toolkit's stubs stand in for its driver, for the linker alone.
  list(TRANSFORM ${backend}_runtime_dirs APPEND /stubs OUTPUT_VARIABLE stubs)
  foreach(flag IN LISTS unit_LINK_FLAGS)
    # CMake hands such an item to ninja and the shell as it is. A space before a dash parts flags.
    string(REGEX REPLACE "([][ \"#$&'()*<>?\\`{|}~])" "\\\\\\1" text "${flag}")
    string(REPLACE "\\ -" " -" text "${text}")
    if(CMAKE_GENERATOR MATCHES "Ninja")
      string(REPLACE "$" "$$" text "${text}")
    endif()
    if(flag MATCHES "^-Wl,")
      target_link_libraries(${target} PUBLIC "${text}")  # in order, as --whole-archive needs
    elseif(flag MATCHES "^-l(.+)")
      unset(library)
      find_library(library "${CMAKE_MATCH_1}" NO_CACHE NO_DEFAULT_PATH
        PATHS ${folders} ${${backend}_runtime_dirs} ${stubs} ${CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES})
      if(NOT library)
        target_link_libraries(${target} PUBLIC "${text}")  # the linker finds it, or says so
        continue()
      endif()
      target_link_libraries(${target} PUBLIC "${library}")
      cmake_path(GET library PARENT_PATH folder)
      if(library MATCHES "\\.so$" AND NOT folder MATCHES "^(/usr)?/lib|/stubs$"
          AND NOT folder IN_LIST ${backend}_runtime_dirs)
        target_link_options(${target} PUBLIC "LINKER:-rpath,${folder}")
      endif()
    endif()
  endforeach()
endfunction()
