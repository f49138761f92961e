# The CPU back end.
find_package(OpenMP REQUIRED COMPONENTS CXX)
if(MSVC) # This is OpenMP 2.0 with `omp simd`. It links its runtime by itself.
  target_compile_options(braid PRIVATE /openmp:experimental)
elseif(BRAID_PORTABLE) # It links no runtime, and takes OpenMP's symbols from the one that torch has loaded.
  target_compile_options(braid PRIVATE ${OpenMP_CXX_FLAGS})
else()
  target_link_libraries(braid PRIVATE OpenMP::OpenMP_CXX)
endif()
braid_bundle(braid cpu.cpp
  src/cpu/backend.cpp
  src/cpu/backward.cpp
  src/cpu/element.cpp
  src/cpu/forward.cpp
  src/cpu/jvp.cpp
  src/cpu/mask_gradient.cpp
  src/cpu/pack.cpp
  src/cpu/rowwise.cpp
  src/cpu/rowwise_backward.cpp
  src/cpu/plan_prepass.cpp
  src/cpu/sparse_probe.cpp
  src/cpu/sparse_regroup.cpp
  src/cpu/sparse_reorder.cpp
  src/cpu/verify.cpp)
target_sources(braid PRIVATE src/cpu/panel.cpp)
include(${CMAKE_CURRENT_LIST_DIR}/highway.cmake)
