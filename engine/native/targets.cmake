# Our targets, inside llama.cpp's own CMake project. build.py copies this folder to expertd/ there.

set(here ${CMAKE_CURRENT_LIST_DIR})

# Our cache sits inside libllama, in place of llama.cpp's own.
file(GLOB_RECURSE cache_sources CONFIGURE_DEPENDS ${here}/cache/*.cpp)
target_sources(llama PRIVATE ${cache_sources})
set_source_files_properties(${cache_sources} TARGET_DIRECTORY llama PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
    INCLUDE_DIRECTORIES "${PROJECT_SOURCE_DIR}/ggml/src;${PROJECT_SOURCE_DIR}/ggml/src/ggml-cpu")
set_source_files_properties(${PROJECT_SOURCE_DIR}/src/llama-moe-cache.cpp TARGET_DIRECTORY llama PROPERTIES HEADER_FILE_ONLY ON)

# These move what llama.cpp keeps private. Naming them as friends would mean patching four of its headers.
file(GLOB memory_sources CONFIGURE_DEPENDS ${here}/memory/*.cpp)
target_sources(llama PRIVATE ${memory_sources})
set_source_files_properties(${memory_sources} TARGET_DIRECTORY llama PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
    COMPILE_OPTIONS -fno-access-control INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/ggml/src)

file(GLOB bridge_sources CONFIGURE_DEPENDS ${here}/bridge/*.cpp ${here}/grammar/*.cpp)
set_source_files_properties(${here}/grammar/constraints.cpp PROPERTIES COMPILE_OPTIONS -fno-access-control)
add_library(expertd SHARED ${bridge_sources})
target_include_directories(expertd PRIVATE ${here} ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(expertd PRIVATE llama-common mtmd)
target_link_options(expertd PRIVATE LINKER:--no-undefined)

add_subdirectory(${here}/emulator)
include(${here}/runpath.cmake)
include(${here}/sanitize.cmake)

add_custom_target(expertd-all DEPENDS expertd ggml-emulated ggml-rpc-server)
