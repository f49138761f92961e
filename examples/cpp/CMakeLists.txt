cmake_minimum_required(VERSION 3.24)
project(braid_example LANGUAGES CXX)

find_package(braid 0.1 REQUIRED)
add_executable(joint_attention joint_attention.cpp)
target_link_libraries(joint_attention PRIVATE braid::braid)

if(braid_CUDA_ARCHITECTURES)
  target_compile_definitions(joint_attention PRIVATE WITH_CUDA)
  target_link_libraries(joint_attention PRIVATE CUDA::cudart_static)
endif()
