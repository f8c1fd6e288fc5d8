#include "bridge/reply.h"
#include "log.h"

// llama-common prints by itself, past llama.cpp's log callback. Keep only its errors.
EXPERTD_API const char * expertd_quiet_common_log(const char * request) {
    return expertd::reply(request, [](const common_json &) {
        common_log_set_verbosity_thold(LOG_LEVEL_ERROR);
        return nullptr;
    });
}
