# Our targets, inside llama.cpp's own CMake project. build.py copies this folder to expertd/ there.

set(here ${CMAKE_CURRENT_LIST_DIR})

# Compiles files of ours into one of llama.cpp's libraries, and leaves out those of its own that they replace.
function(add_to target)
    cmake_parse_arguments(PARSE_ARGV 1 arg "" "" INSTEAD_OF)
    target_sources(${target} PRIVATE ${arg_UNPARSED_ARGUMENTS})
    set_source_files_properties(${arg_UNPARSED_ARGUMENTS} TARGET_DIRECTORY ${target} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
    foreach(file ${arg_INSTEAD_OF})
        set_source_files_properties(${PROJECT_SOURCE_DIR}/${file} TARGET_DIRECTORY ${target} PROPERTIES HEADER_FILE_ONLY ON)
    endforeach()
endfunction()

file(GLOB_RECURSE step_sources CONFIGURE_DEPENDS ${here}/adapter/*.cpp ${here}/cache/*.cpp ${here}/head/*.cpp ${here}/memory/*.cpp)
list(REMOVE_ITEM step_sources ${here}/adapter/projector.cpp)
add_to(llama ${step_sources} INSTEAD_OF src/llama-moe-cache.cpp)
set_source_files_properties(${step_sources} TARGET_DIRECTORY llama PROPERTIES
    INCLUDE_DIRECTORIES "${PROJECT_SOURCE_DIR}/ggml/src;${PROJECT_SOURCE_DIR}/ggml/src/ggml-cpu")
add_to(llama-common ${here}/sampling/shortlist.cpp)
add_to(mtmd ${here}/adapter/projector.cpp INSTEAD_OF tools/mtmd/mtmd.cpp)

# Only the adapter sees what llama.cpp keeps private. Naming it as a friend would mean patching four headers.
file(GLOB adapter_sources ${here}/adapter/*.cpp)
set_property(SOURCE ${adapter_sources} TARGET_DIRECTORY llama mtmd APPEND PROPERTY COMPILE_OPTIONS -fno-access-control)

file(GLOB_RECURSE bridge_sources CONFIGURE_DEPENDS ${here}/bridge/*.cpp)
add_library(expertd SHARED ${bridge_sources})
target_include_directories(expertd PRIVATE ${here} ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/ggml/src)
target_link_libraries(expertd PRIVATE llama-common mtmd)
target_link_options(expertd PRIVATE LINKER:--no-undefined)

add_subdirectory(${here}/emulator)
include(${here}/runpath.cmake)
include(${here}/sanitize.cmake)

add_custom_target(expertd-all DEPENDS expertd ggml-emulated ggml-rpc-server)
