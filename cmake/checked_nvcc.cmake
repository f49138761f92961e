# cmake -P checked_nvcc.cmake -- nvcc ...
#
# Runs nvcc, and fails if ptxas reports that it serialised wgmma. That halves the kernel's speed, yet it is
# only a notice, which no flag turns into an error.
cmake_minimum_required(VERSION 3.24)

math(EXPR last "${CMAKE_ARGC} - 1")
foreach(index RANGE 4 ${last})
  string(REPLACE ";" "\\;" argument "${CMAKE_ARGV${index}}")
  list(APPEND command "${argument}")
endforeach()

execute_process(COMMAND ${command} RESULT_VARIABLE status
  OUTPUT_VARIABLE report ERROR_VARIABLE report ECHO_OUTPUT_VARIABLE ECHO_ERROR_VARIABLE)
if(report MATCHES "\\(C75[0-9][0-9]\\)")
  message(FATAL_ERROR
    "Braid: this nvcc would make the Hopper kernels run at half speed. Use a version that docs/development.md lists.")
elseif(NOT status EQUAL 0)
  message(FATAL_ERROR "nvcc failed: ${status}")
endif()
