cmake_minimum_required(VERSION 3.24)
project(braid VERSION 0.1.0 LANGUAGES CXX)

set(BRAID_CUDA AUTO CACHE STRING "Build the GPU kernels: ON, OFF, or AUTO for whenever nvcc is found")
set(BRAID_CUDA_ARCHITECTURES auto CACHE STRING
  "The GPUs to build for: auto for those of this machine, all, or a list such as 86,90,ptx")
set(BRAID_HIGHWAY AUTO CACHE STRING
  "Build the CPU kernels on Highway: ON, OFF, or AUTO for whenever it is installed or can be downloaded")
option(BRAID_PYTHON "Build the Python module" OFF)
option(BRAID_PORTABLE "Build that module for every Python and Linux, as a wheel needs" OFF)
option(BRAID_TESTS "Build the C++ tests" OFF)
option(BRAID_STRICT "Treat warnings and register spills as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

# What Braid's own sources and tests are compiled with.
add_library(braid_internal INTERFACE)
target_include_directories(braid_internal INTERFACE include src)
if(MSVC)
  # Without /Zc:__cplusplus, CUDA's header does not align a CUtensorMap.
  set(conformance /permissive- /Zc:__cplusplus /Zc:preprocessor /utf-8 /bigobj)
  list(TRANSFORM conformance PREPEND -Xcompiler= OUTPUT_VARIABLE nvcc_flags)
  set(cxx_flags ${conformance} $<$<BOOL:${BRAID_STRICT}>:/WX>)
  target_compile_definitions(braid_internal INTERFACE NOMINMAX WIN32_LEAN_AND_MEAN _CRT_SECURE_NO_WARNINGS)
else()
  set(nvcc_flags "")
  set(cxx_flags -Wall -Wextra -Wpedantic -Wshadow $<$<BOOL:${BRAID_STRICT}>:-Werror>)
endif()
target_compile_options(braid_internal INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:${cxx_flags}>" "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")

include(cmake/bundle.cmake)
add_library(braid STATIC)
braid_bundle(braid core.cpp
  src/base/message.cpp
  src/core/align_pieces.cpp
  src/core/attention.cpp
  src/core/attention_backward.cpp
  src/core/attention_jvp.cpp
  src/core/braid.cpp
  src/core/check.cpp
  src/core/device.cpp
  src/core/lower_masks.cpp
  src/core/lower_merge.cpp
  src/core/lower_modulation.cpp
  src/core/lower_problem.cpp
  src/core/lower_sparsity.cpp
  src/core/lower_transform.cpp
  src/core/postpass.cpp
  src/core/precision.cpp
  src/core/prepass.cpp
  src/core/range_mask.cpp
  src/core/shard.cpp
  src/core/sparse.cpp
  src/core/sparse_batches.cpp
  src/core/sparse_slices.cpp
  src/core/sparse_stages.cpp
  src/core/verify.cpp
  src/core/workspace.cpp
  src/plan/blocks.cpp
  src/plan/slice.cpp
  src/plan/split_kv.cpp
  src/plan/planner.cpp
  src/ir/ranges.cpp
  src/plan/transpose.cpp)
add_library(braid::braid ALIAS braid)
target_include_directories(braid INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(braid INTERFACE cxx_std_20)
target_link_libraries(braid PRIVATE $<BUILD_INTERFACE:braid_internal>)
target_compile_definitions(braid PRIVATE
  BRAID_VERSION="${PROJECT_VERSION}" BRAID_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")

include(cmake/cpu.cmake)

if(BRAID_CUDA AND NOT CMAKE_CUDA_COMPILER)
  find_program(BRAID_NVCC NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
    PATH_SUFFIXES bin)
  if(BRAID_NVCC)
    set(CMAKE_CUDA_COMPILER ${BRAID_NVCC})
  elseif(NOT BRAID_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "BRAID_CUDA is on, but nvcc was not found. Put it on PATH or set CUDA_HOME.")
  endif()
endif()
if(BRAID_CUDA AND CMAKE_CUDA_COMPILER)
  include(cmake/cuda.cmake)
  message(STATUS "Braid: building for the CPU, and with CUDA ${CUDAToolkit_VERSION} for ${BRAID_BUILT_ARCHITECTURES}")
else()
  message(STATUS "Braid: building for the CPU only (BRAID_CUDA is off, or nvcc was not found)")
endif()

include(cmake/install.cmake)

if(BRAID_PYTHON)
  include(cmake/python.cmake)
endif()

if(BRAID_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
