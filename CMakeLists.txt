cmake_minimum_required(VERSION 3.18...3.31)
project(jax_ltblas LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE
  RESULT_VARIABLE JAXLIB_STATUS)
if(NOT JAXLIB_STATUS EQUAL 0)
  message(FATAL_ERROR "The XLA FFI headers come from jaxlib, which ${Python_EXECUTABLE} cannot import.")
endif()

foreach(kernel eight_bits.cu inverse_by_group.cu inverse_by_thread.cu numbers.cu pointers.ptx
               quantize_rows.cu quantize_tiles.cu)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ffi/kernels/${kernel})
  get_filename_component(stem ${kernel} NAME_WE)
  string(TOUPPER ${stem} stem)
  file(READ ffi/kernels/${kernel} ${stem}_SOURCE)
endforeach()
configure_file(ffi/kernels/sources.h.in generated/kernels/sources.h @ONLY)

nanobind_add_module(_jax_ltblas NOMINSIZE
  ffi/module.cc
  ffi/handlers/batch_norm.cc
  ffi/handlers/geam.cc
  ffi/handlers/gemv.cc
  ffi/handlers/inverse.cc
  ffi/handlers/matmul.cc
  ffi/handlers/matmul_search.cc
  ffi/handlers/quantize.cc
  ffi/handlers/sparse.cc
  ffi/plans/batch_norm_descriptors.cc
  ffi/plans/batch_norm_plan.cc
  ffi/plans/batch_norm_problem.cc
  ffi/plans/geam_plan.cc
  ffi/plans/geam_problem.cc
  ffi/plans/gemv_plan.cc
  ffi/plans/gemv_problem.cc
  ffi/plans/getri_plan.cc
  ffi/plans/host_scale.cc
  ffi/plans/inverse_plan.cc
  ffi/plans/inverse_problem.cc
  ffi/plans/kernel_module.cc
  ffi/plans/matmul_configuration.cc
  ffi/plans/matmul_descriptors.cc
  ffi/plans/matmul_explorer.cc
  ffi/plans/matmul_plan.cc
  ffi/plans/matmul_problem.cc
  ffi/plans/matmul_search.cc
  ffi/plans/matmul_stopwatch.cc
  ffi/plans/matrix_layout.cc
  ffi/plans/quantize_plan.cc
  ffi/plans/quantize_problem.cc
  ffi/plans/random_fill.cc
  ffi/plans/sparse_descriptors.cc
  ffi/plans/sparse_plan.cc
  ffi/plans/sparse_problem.cc
  ffi/plans/sparse_search.cc
  ffi/plans/stream_timer.cc
  ffi/vendor/cublas.cc
  ffi/vendor/cublaslt.cc
  ffi/vendor/cudnn.cc
  ffi/vendor/cusparselt.cc
  ffi/vendor/driver.cc
  ffi/vendor/library.cc
  ffi/vendor/nvrtc.cc)
target_include_directories(_jax_ltblas PRIVATE ffi "${CMAKE_CURRENT_BINARY_DIR}/generated")
target_include_directories(_jax_ltblas SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_compile_options(_jax_ltblas PRIVATE -Wall -Wextra)
target_link_libraries(_jax_ltblas PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# Top level, so that Python started in a checkout still finds the installed extension.
install(TARGETS _jax_ltblas LIBRARY DESTINATION .)
