# The Python module.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)

# In its split mode, nanobind leaves all that depends on Python's version to the package nanobind-backend.
if(BRAID_PORTABLE)
  find_package(nanobind 3 CONFIG REQUIRED)
  set(stable_abi BACKEND_MODULE nanobind_backend)
else()
  find_package(nanobind CONFIG REQUIRED)
endif()
nanobind_add_module(_native NB_DOMAIN braid NB_SUPPRESS_WARNINGS NOMINSIZE ${stable_abi}
  src/bindings/module.cpp src/bindings/range_mask.cpp)
target_link_libraries(_native PRIVATE braid braid_internal)
target_include_directories(_native SYSTEM PRIVATE third_party)

# Keeps this module's CUDA runtime apart from torch's. On Windows, nothing is exported unless it is marked.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
endif()
install(TARGETS _native LIBRARY DESTINATION braid_attn COMPONENT python)
