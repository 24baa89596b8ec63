cmake_minimum_required(VERSION 3.18)
project(modelkiln_quantize LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_kernels MODULE NO_EXTRAS native/module.cpp)

# One source, compiled for each tier. A fused multiply-add would round differently on each CPU.
function(add_tier name)
  add_library(${name} OBJECT native/kernels.cpp)
  target_compile_definitions(${name} PRIVATE TIER=${name})
  target_compile_options(${name} PRIVATE -O3 -fno-fast-math -ffp-contract=off -Wall -Wextra ${ARGN})
  target_link_libraries(_kernels PRIVATE ${name})
endfunction()

add_tier(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_tier(avx2 -mavx2)
  target_compile_definitions(_kernels PRIVATE HAS_AVX2_TIER)
endif()

install(TARGETS _kernels LIBRARY DESTINATION modelkiln/quantize)
