# The CPU back end. Its SIMD core is compiled once for each instruction set, and chosen at run time.
find_package(OpenMP REQUIRED COMPONENTS CXX)
if(BRAID_PORTABLE) # It links no runtime, and takes OpenMP's symbols from the one that torch has loaded.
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

function(braid_panel_kernel isa symbol)
  add_library(braid_panel_${isa} OBJECT src/cpu/panel.cpp)
  target_link_libraries(braid_panel_${isa} PRIVATE braid_internal)
  target_compile_definitions(braid_panel_${isa} PRIVATE BRAID_PANEL_ISA="${isa}" BRAID_PANEL_KERNEL=${symbol})
  target_compile_options(braid_panel_${isa} PRIVATE -ffp-contract=fast ${ARGN})
  target_sources(braid PRIVATE $<TARGET_OBJECTS:braid_panel_${isa}>)
endfunction()

braid_panel_kernel(baseline kBaselineKernel)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  braid_panel_kernel(avx2 kAvx2Kernel -mavx2 -mfma)
  braid_panel_kernel(avx512 kAvx512Kernel -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma)
endif()
