#include "instruction_set.h"

#include "ggml-cpu.h"
#include "ggml_cpu.h"

#include <initializer_list>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace expertd {

bool runs(instruction_set set) {
#ifdef __x86_64__
#define BACKEND_HAS(feature) EXPERTD_CPU_FUNCTION(ggml_cpu_has_##feature)()
    unsigned a, b, c, d; // for the features that older compilers cannot name
    switch (set) {
        case instruction_set::general:
            break;
        case instruction_set::avx2:
            return BACKEND_HAS(avx2) && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
        case instruction_set::avx_vnni:
            return runs(instruction_set::avx2) && BACKEND_HAS(avx_vnni) && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & bit_AVXVNNI;
        case instruction_set::avx512: // a processor with these two has all that the kernels use
            return BACKEND_HAS(avx512) && __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vnni");
    }
#endif
    return set == instruction_set::general;
}

instruction_set fastest_instruction_set() {
    for (instruction_set set : { instruction_set::avx512, instruction_set::avx_vnni, instruction_set::avx2 }) {
        if (runs(set)) {
            return set;
        }
    }
    return instruction_set::general;
}

} // namespace expertd
