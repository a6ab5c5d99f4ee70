# device_test.cc is built twice: against the library's own `cuda`, and against the same kernels
# compiled for the host. The second program defines make_cuda_device() itself, so the linker never
# takes the library's.

add_library(zerodrift_device_tests OBJECT EXCLUDE_FROM_ALL device_test.cc gpu_cases.cc)
target_link_libraries(zerodrift_device_tests PUBLIC zerodrift_test_support)
set_source_files_properties(device_test.cc gpu_cases.cc executor_test.cc step_graph_test.cc
                            ../train/pinned_test.cc PROPERTIES COMPILE_OPTIONS -O0)

# It needs a GPU, so the kit runs it and CTest does not.
if(ZERODRIFT_CUDA)
  add_executable(zerodrift_gpu_tests ../train/pinned_test.cc ${standalone_sources})
  target_link_libraries(zerodrift_gpu_tests PRIVATE zerodrift_device_tests zerodrift_test_support)
endif()

file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/kernels/cuda/*.cu)
list(FILTER kernels EXCLUDE REGEX "/runtime\\.cu$")
set(as_host -include cuda/dialect.h -fno-strict-aliasing -Wno-unknown-pragmas)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${as_host}")

add_library(zerodrift_host_cuda OBJECT ${kernels} executor.cc fiber.cc host_runtime.cc instructions.cc)
target_include_directories(zerodrift_host_cuda PUBLIC ..)
target_link_libraries(zerodrift_host_cuda PUBLIC zerodrift zerodrift_internals)

add_executable(zerodrift_cuda_tests executor_test.cc step_graph_test.cc)
target_link_libraries(zerodrift_cuda_tests PRIVATE zerodrift_host_cuda zerodrift_device_tests
                      zerodrift_test_support)
add_shards(zerodrift_cuda_tests 2)

# The GPU's benchmark, on small shapes, so that its own code has run before it meets one.
if(ZERODRIFT_BENCHMARKS)
  file(GLOB benchmark CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/bench/cuda/*.cc)
  add_executable(bench_host_cuda ${benchmark})
  target_link_libraries(bench_host_cuda PRIVATE zerodrift_host_cuda)
  add_test(NAME bench_host_cuda COMMAND bench_host_cuda --small probe matmul attention router step)
endif()
