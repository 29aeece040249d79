cmake_minimum_required(VERSION 3.18)
project(serve CXX)

# find_package(Torch) would need the CUDA toolkit for a CUDA build of torch, even to run on the CPU.
find_package(Python3 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python3_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE TORCH OUTPUT_STRIP_TRAILING_WHITESPACE)
find_library(TORCH_CPU torch_cpu PATHS ${TORCH}/lib NO_DEFAULT_PATH REQUIRED)
find_library(C10 c10 PATHS ${TORCH}/lib NO_DEFAULT_PATH REQUIRED)

add_executable(serve serve.cpp)
target_compile_features(serve PRIVATE cxx_std_20)
target_include_directories(serve SYSTEM PRIVATE ${TORCH}/include)
target_link_libraries(serve PRIVATE ${TORCH_CPU} ${C10})
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  # The package's library must find libtorch too. It inherits an RPATH, and not a RUNPATH.
  target_link_options(serve PRIVATE LINKER:--disable-new-dtags)
endif()
