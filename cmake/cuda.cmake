# The CUDA back end. It links the static runtime and nothing else, so it loads where there is no driver.
set(CMAKE_CUDA_ARCHITECTURES OFF) # Not every CMake knows sm_90a; the flag is given below.
enable_language(CUDA)
find_package(CUDAToolkit 12.4 REQUIRED)
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_STANDARD 20)

add_library(braid_cuda OBJECT
  src/cuda/backend.cpp
  src/cuda/placeholder.cu
  src/cuda/runtime.cu
  src/cuda/survey.cu
  src/cuda/rowwise/merge.cu
  src/cuda/rowwise/modulate.cu
  src/cuda/rowwise/modulate_backward.cu
  src/cuda/rowwise/moments.cu
  src/cuda/rowwise/parcel.cu
  src/cuda/rowwise/query_terms.cu
  src/cuda/rowwise/rewrite.cu
  src/cuda/rowwise/rewrite_backward.cu
  src/cuda/rowwise/summation.cu
  src/cuda/sm90/attention.cpp
  src/cuda/sm90/backward/kernel.cu
  src/cuda/sm90/backward/launch.cpp
  src/cuda/sm90/forward/kernel.cu
  src/cuda/sm90/forward/launch.cpp)
target_link_libraries(braid_cuda PRIVATE braid_internal CUDA::cudart_static)

set(flags --expt-relaxed-constexpr -gencode=arch=compute_90a,code=sm_90a)
if(BRAID_STRICT)
  list(APPEND flags -Werror=all-warnings -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
  set_target_properties(braid_cuda PROPERTIES CUDA_COMPILER_LAUNCHER ${CMAKE_CURRENT_LIST_DIR}/strict_nvcc.sh)
endif()
target_compile_options(braid_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")

target_sources(braid PRIVATE $<TARGET_OBJECTS:braid_cuda>)
target_link_libraries(braid PRIVATE CUDA::cudart_static)
target_compile_definitions(braid PRIVATE BRAID_CUDA_VERSION="${CUDAToolkit_VERSION}")
