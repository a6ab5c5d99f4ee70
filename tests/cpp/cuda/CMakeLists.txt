# device_test.cc is built twice: against the library's own `cuda`, and against the same kernels
# compiled for the host. The second program defines make_cuda_device() itself, so the linker never
# takes the library's.

add_library(zerodrift_device_tests OBJECT EXCLUDE_FROM_ALL device_test.cc gpu_cases.cc)
target_link_libraries(zerodrift_device_tests PUBLIC zerodrift_test_support)
set_source_files_properties(device_test.cc gpu_cases.cc executor_test.cc PROPERTIES COMPILE_OPTIONS -O0)

# It needs a GPU, so tools/gpu_check.sh runs it and CTest does not.
if(ZERODRIFT_CUDA)
  add_executable(zerodrift_gpu_tests)
  target_link_libraries(zerodrift_gpu_tests PRIVATE zerodrift_device_tests zerodrift_test_support)
endif()

file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/kernels/cuda/*.cu)
list(FILTER kernels EXCLUDE REGEX "/runtime\\.cu$")
set(as_host -include cuda/dialect.h -fno-strict-aliasing -Wno-unknown-pragmas)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${as_host}")

add_executable(zerodrift_cuda_tests ${kernels} executor.cc executor_test.cc fiber.cc
               host_runtime.cc instructions.cc)
target_link_libraries(zerodrift_cuda_tests PRIVATE zerodrift_device_tests zerodrift_test_support)
add_shards(zerodrift_cuda_tests 2)
