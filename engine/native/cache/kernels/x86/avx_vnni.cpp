#ifdef __x86_64__

#include "target.h"

EXPERTD_BEGIN_TARGET("avx2,fma,f16c,avxvnni")

#include "avx2.h"

namespace expertd {
namespace {

EXPERTD_INLINE ints add_products(ints sum, ints weights, ints input) { return _mm256_dpbusd_avx_epi32(sum, weights, input); }

} // namespace
} // namespace expertd

#include "vnni.h"

#include "decode.h"
#include "multiply.h"

EXPERTD_END_TARGET

const expertd::kernel * expertd::avx_vnni_kernel(ggml_type type) {
    return kernel_for(type);
}

#endif
