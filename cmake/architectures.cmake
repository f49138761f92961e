# Which GPUs to build for.

# Ampere and Ada, Hopper, and Blackwell's two families. The driver compiles the PTX for any other.
set(BRAID_ALL_ARCHITECTURES 80 90 100 120 ptx)

# `request` is auto, all, or capabilities such as 86 and perhaps ptx, parted by commas. `found` lists those of
# the machine's GPUs, and `known` those that nvcc can compile for. Any that it cannot are left to the PTX.
function(braid_choose_architectures result request found known)
  string(REGEX REPLACE "[, ;]+" ";" wanted "${request}")
  string(REPLACE "." "" wanted "${wanted}")
  if(wanted STREQUAL "auto")
    string(REPLACE "." "" wanted "${found}")
    list(FILTER wanted INCLUDE REGEX "^([89][0-9]|[1-9][0-9][0-9])$")
    if(NOT wanted)
      set(wanted all)
    endif()
  endif()
  if(wanted STREQUAL "all")
    set(wanted ${BRAID_ALL_ARCHITECTURES})
  endif()

  set(chosen "")
  foreach(name IN LISTS wanted)
    if(NOT name MATCHES "^(ptx|[89][0-9]|[1-9][0-9][0-9])$")
      set(chosen "")
      break()
    elseif(name IN_LIST known)
      list(APPEND chosen ${name})
    else()
      list(APPEND chosen ptx)
    endif()
  endforeach()
  if(NOT chosen)
    message(FATAL_ERROR "BRAID_CUDA_ARCHITECTURES: is '${request}'; expected auto, all, or a list such as "
      "86,90,ptx of compute capabilities from 80 on")
  endif()
  list(REMOVE_DUPLICATES chosen)
  list(SORT chosen COMPARE NATURAL)
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()

# Asks the driver and nvcc.
function(braid_find_architectures result request)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE gpus ERROR_QUIET TIMEOUT 60)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE codes COMMAND_ERROR_IS_FATAL ANY)
  string(REPLACE "\n" ";" found "${gpus}")
  string(REGEX MATCHALL "[0-9]+" known "${codes}")
  braid_choose_architectures(chosen "${request}" "${found}" "${known}")
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()
