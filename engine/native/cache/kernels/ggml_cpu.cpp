#include "ggml_cpu.h"

#include "ggml-backend.h"

#include <dlfcn.h>

namespace expertd {
namespace {

// The registry hands out only a few functions, but any of them leads to the library.
void * open_cpu_backend() {
    ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    Dl_info            found;
    GGML_ASSERT(cpu && dladdr(ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu), "ggml_backend_set_n_threads"), &found));
    return dlopen(found.dli_fname, RTLD_NOW | RTLD_NOLOAD);
}

} // namespace

void * find_in_cpu_backend(const char * name) {
    static void * const library  = open_cpu_backend();
    void *              function = library ? dlsym(library, name) : nullptr;
    if (!function) {
        GGML_ABORT("the CPU backend has no %s", name);
    }
    return function;
}

} // namespace expertd
