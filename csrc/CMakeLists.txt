cmake_minimum_required(VERSION 3.18...3.31)
project(raydl LANGUAGES CXX)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE
  avx2.cpp avx512.cpp chunks.cpp clouds.cpp colour.cpp examples.cpp filters.cpp huffman.cpp
  jpeg.cpp jpeg_file.cpp module.cpp portable.cpp progressive.cpp render.cpp resize.cpp scan.cpp
  sequences.cpp taps.cpp warp.cpp yuv.cpp)
# A fused multiply-add rounds once, and would give other bytes on the processors that have it.
target_compile_options(_native PRIVATE -ffp-contract=off -fno-trapping-math -Wall -Wextra)

if(SKBUILD_STATE STREQUAL "editable")
  # A path file and no import hook, so that PYTHONPATH can still put another checkout first.
  get_filename_component(checkout "${PROJECT_SOURCE_DIR}" DIRECTORY)
  set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${checkout}/raydl")
  file(WRITE "${PROJECT_BINARY_DIR}/raydl.pth" "${checkout}\n")
  install(FILES "${PROJECT_BINARY_DIR}/raydl.pth" DESTINATION .)
else()
  install(TARGETS _native LIBRARY DESTINATION raydl)
endif()
