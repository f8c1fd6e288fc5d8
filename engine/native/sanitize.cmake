# Instruments our C++ alone, so that a change of sanitizer compiles none of the rest of llama.cpp again.

set(EXPERTD_SANITIZE none CACHE STRING "The sanitizer for expertd's sources: none, address or thread")
if(EXPERTD_SANITIZE STREQUAL "none")
    return()
endif()

set(flags -fsanitize=${EXPERTD_SANITIZE} -O1 -g1 -fno-omit-frame-pointer)
if(EXPERTD_SANITIZE STREQUAL "address")
    # As traps, which AddressSanitizer reports: beside it, GCC's UBSan runtime ignores log_path.
    list(APPEND flags -fsanitize=undefined -fsanitize-undefined-trap-on-error)
endif()

# The patches put our inline code into this one.
set(patched_sources ${PROJECT_SOURCE_DIR}/src/llama-context.cpp)
set_property(SOURCE ${step_sources} ${patched_sources} TARGET_DIRECTORY llama
    APPEND PROPERTY COMPILE_OPTIONS ${flags})
foreach(target expertd ggml-emulated)
    target_compile_options(${target} PRIVATE ${flags})
endforeach()
foreach(target llama expertd ggml-emulated)
    target_link_options(${target} PRIVATE -fsanitize=${EXPERTD_SANITIZE})
endforeach()
