cmake_minimum_required(VERSION 3.18)
project(modelkiln_quantize LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# One source, compiled for each tier. A fused multiply-add would round differently on each CPU.
function(add_tier module source tier)
  set(name ${module}_${tier})
  add_library(${name} OBJECT ${source})
  target_compile_definitions(${name} PRIVATE TIER=${tier})
  target_compile_options(${name} PRIVATE -O3 -fno-fast-math -ffp-contract=off -Wall -Wextra ${ARGN})
  target_link_libraries(${module} PRIVATE ${name})
endfunction()

function(add_extension module bindings source)
  pybind11_add_module(${module} MODULE NO_EXTRAS ${bindings})
  add_tier(${module} ${source} baseline)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
    add_tier(${module} ${source} avx2 -mavx2)
    target_compile_definitions(${module} PRIVATE HAS_AVX2_TIER)
  endif()
  install(TARGETS ${module} LIBRARY DESTINATION modelkiln/quantize)
endfunction()

add_extension(_kernels native/module.cpp native/kernels.cpp)
add_extension(_feedback native/feedback_module.cpp native/feedback.cpp)
