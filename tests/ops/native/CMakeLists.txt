# The library with the programs that `make sanitize`, `make test-arm` and `make fuzz` run.
cmake_minimum_required(VERSION 3.24)
project(recexport_tests LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
add_subdirectory(../../../ops/native library)

if(FUZZ)
  add_executable(fuzz fuzz.cpp)
  target_link_libraries(fuzz PRIVATE recexport -fsanitize=fuzzer)
else()
  add_executable(replay replay.cpp)
  target_link_libraries(replay PRIVATE recexport pthread)
endif()
