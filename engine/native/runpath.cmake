# Lets a GPU backend find the toolkit that it was built with, wherever that is. Only linking depends on this.

set(toolkit_libraries
    ${CUDA_cudart_LIBRARY} ${CUDA_cublas_LIBRARY} ${CUDA_cublasLt_LIBRARY} ${NCCL_LIBRARY} ${Vulkan_LIBRARY})
# ROCm's packages are described in lib/cmake/NAME.
foreach(package ${hip_DIR} ${hipblas_DIR} ${rocblas_DIR} ${rccl_DIR})
    cmake_path(GET package PARENT_PATH packages)
    list(APPEND toolkit_libraries ${packages})
endforeach()

set(toolkit_folders "")
foreach(library ${toolkit_libraries})
    if(EXISTS ${library})
        file(REAL_PATH ${library} library)
        cmake_path(GET library PARENT_PATH folder)
        list(APPEND toolkit_folders ${folder})
    endif()
endforeach()
list(REMOVE_DUPLICATES toolkit_folders)
# A stub would stand in for the driver, and find no card.
list(FILTER toolkit_folders EXCLUDE REGEX "/stubs$")

foreach(backend ggml-cuda ggml-hip ggml-vulkan)
    if(TARGET ${backend})
        # After $ORIGIN: a toolkit that the build fetched has its libraries copied beside ours.
        set_property(TARGET ${backend} APPEND PROPERTY INSTALL_RPATH ${toolkit_folders})
    endif()
endforeach()
