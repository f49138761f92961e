# The CUDA back end. It links the static runtime and nothing else, so it loads where there is no driver.
set(CMAKE_CUDA_ARCHITECTURES OFF) # Each group of kernels gets its own flags below.
enable_language(CUDA)
find_package(CUDAToolkit 12.4 REQUIRED)
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_STANDARD 20)
set_target_properties(braid PROPERTIES CUDA_ARCHITECTURES OFF) # It is older than that default.

include(${CMAKE_CURRENT_LIST_DIR}/architectures.cmake)
braid_find_architectures(architectures "${BRAID_CUDA_ARCHITECTURES}")
list(JOIN architectures "," BRAID_BUILT_ARCHITECTURES)

# The mma.sync kernels are the same PTX on every GPU. The small kernels use Hopper's instructions if they can.
foreach(architecture IN LISTS architectures)
  if(architecture STREQUAL "ptx")
    list(APPEND mma_code -gencode=arch=compute_80,code=compute_80)
    list(APPEND small_code -gencode=arch=compute_80,code=compute_80)
    continue()
  endif()
  set(level 80)
  if(architecture GREATER_EQUAL 90)
    set(level 90)
  endif()
  list(APPEND mma_code -gencode=arch=compute_80,code=sm_${architecture})
  list(APPEND small_code -gencode=arch=compute_${level},code=sm_${architecture})
endforeach()

function(braid_kernels name code)
  add_library(braid_${name} OBJECT ${ARGN})
  target_link_libraries(braid_${name} PRIVATE braid_internal CUDA::cudart_static)
  set(flags --expt-relaxed-constexpr ${code})
  if(BRAID_STRICT)
    list(APPEND flags -Werror=all-warnings -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
  endif()
  set_target_properties(braid_${name} PROPERTIES
    CUDA_COMPILER_LAUNCHER "${CMAKE_COMMAND};-P;${CMAKE_CURRENT_FUNCTION_LIST_DIR}/checked_nvcc.cmake;--")
  target_compile_options(braid_${name} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
  target_sources(braid PRIVATE $<TARGET_OBJECTS:braid_${name}>)
endfunction()

# No unit takes much longer to compile than the others, so that more processors make a build shorter.
if(90 IN_LIST architectures)
  set(hopper_code -gencode=arch=compute_90a,code=sm_90a)
  foreach(dtype BFloat16 Float16)
    braid_kernels(sm90_${dtype} ${hopper_code} src/cuda/sm90/forward/kernel.cu)
    target_compile_definitions(braid_sm90_${dtype} PRIVATE BRAID_DTYPE=k${dtype})
  endforeach()
  braid_kernels(sm90 ${hopper_code})
  braid_bundle(braid_sm90 sm90.cu
    src/cuda/sm90/backward/kernel.cu
    src/cuda/sm90/eight_bit/kernel.cu
    src/cuda/sm90/reserve_sms.cu)
  braid_kernels(sm90_tangent ${hopper_code} src/cuda/sm90/tangent/kernel.cu)
  braid_kernels(sm90_two_pass ${hopper_code} src/cuda/sm90/two_pass/kernel.cu)
  set(hopper_launchers
    src/cuda/sm90/attention.cpp
    src/cuda/sm90/backward/launch.cpp
    src/cuda/sm90/eight_bit/launch.cpp
    src/cuda/sm90/forward/launch.cpp
    src/cuda/sm90/forward/schedule.cpp
    src/cuda/sm90/tangent/launch.cpp
    src/cuda/sm90/two_pass/launch.cpp)
endif()

braid_kernels(sm80 "${mma_code}"
  src/cuda/sm80/backward/kernel.cu
  src/cuda/sm80/backward/mask_gradient.cu
  src/cuda/sm80/eight_bit/kernel.cu
  src/cuda/sm80/forward/kernel.cu
  src/cuda/sm80/tangent/kernel.cu)

braid_kernels(small "${small_code}")
braid_bundle(braid_small small.cu
  src/cuda/runtime/queue.cu
  src/cuda/attention/block_prepass.cu
  src/cuda/attention/plan_prepass.cu
  src/cuda/attention/tangent/params.cu
  src/cuda/rowwise/verify.cu
  src/cuda/rowwise/activate.cu
  src/cuda/rowwise/merge.cu
  src/cuda/rowwise/modulate.cu
  src/cuda/rowwise/modulate_backward.cu
  src/cuda/norm_rope/moments.cu
  src/cuda/norm_rope/pack.cu
  src/cuda/attention/backward/query_terms.cu
  src/cuda/norm_rope/rewrite.cu
  src/cuda/norm_rope/rewrite_backward.cu
  src/cuda/rowwise/summation.cu)

braid_kernels(approximate "${small_code}")
braid_bundle(braid_approximate approximate.cu
  src/cuda/quant/calibrate.cu
  src/cuda/quant/quantize.cu
  src/cuda/sparse/bisect.cu
  src/cuda/sparse/choose.cu
  src/cuda/sparse/describe.cu
  src/cuda/sparse/fit.cu
  src/cuda/sparse/regroup.cu
  src/cuda/sparse/reorder.cu)

braid_bundle(braid launchers.cpp
  src/cuda/backend.cpp
  src/cuda/attention/backward/params.cpp
  src/cuda/attention/forward/params.cpp
  src/cuda/quant/launch.cpp
  src/cuda/sm80/backward/launch.cpp
  src/cuda/sm80/eight_bit/launch.cpp
  src/cuda/sm80/forward/launch.cpp
  src/cuda/sm80/tangent/launch.cpp
  ${hopper_launchers})

target_link_libraries(braid PRIVATE CUDA::cudart_static)
target_compile_definitions(braid PRIVATE BRAID_CUDA_VERSION="${CUDAToolkit_VERSION}"
  BRAID_ARCHITECTURES="${BRAID_BUILT_ARCHITECTURES}" BRAID_HOPPER=$<TARGET_EXISTS:braid_sm90>)
