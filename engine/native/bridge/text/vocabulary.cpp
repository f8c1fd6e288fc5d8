// A model's tokenizer without its weights. The text helper uses this in place of the bindings, which
// would bring numpy into its memory.

#include "bridge/reply.h"
#include "common.h"
#include "log.h"

#include <stdexcept>

namespace {

thread_local std::string first_error;

void keep_first_error(ggml_log_level level, const char * text, void *) {
    if (level == GGML_LOG_LEVEL_ERROR && first_error.empty()) {
        first_error = string_strip(text);
    }
}

common_json sampling_defaults(const llama_model * model) {
    common_json defaults = common_json::object();
    for (const auto & [name, key] : {
             std::pair{ "temperature",    LLAMA_MODEL_META_KEY_SAMPLING_TEMP },
             std::pair{ "top_k",          LLAMA_MODEL_META_KEY_SAMPLING_TOP_K },
             std::pair{ "top_p",          LLAMA_MODEL_META_KEY_SAMPLING_TOP_P },
             std::pair{ "min_p",          LLAMA_MODEL_META_KEY_SAMPLING_MIN_P },
             std::pair{ "repeat_penalty", LLAMA_MODEL_META_KEY_SAMPLING_PENALTY_REPEAT },
         }) {
        char text[64] = "";
        llama_model_meta_val_str(model, llama_model_meta_key_str(key), text, sizeof(text));
        if (const auto value = common_json::parse_no_throw(text); value.is_number()) {
            defaults[name] = value;
        }
    }
    return defaults;
}

} // namespace

// The model lives as long as the process. Logging is turned off: every fault here goes back in a reply.
EXPERTD_API const char * expertd_vocabulary_open(const char * request) {
    return expertd::reply(request, [](const common_json & body) {
        llama_log_set(keep_first_error, nullptr);
        common_log_set_verbosity_thold(LOG_LEVEL_OUTPUT);

        std::vector<llama_model_kv_override> overrides;
        for (const common_json & each : body.at("overrides")) {
            if (!string_parse_kv_override(each.get<std::string>().c_str(), overrides)) {
                throw std::runtime_error("--override-kv cannot be " + each.get<std::string>());
            }
        }
        overrides.emplace_back(); // an empty key ends the list

        auto params         = llama_model_default_params();
        params.vocab_only   = true;
        params.kv_overrides = overrides.data();
        const auto * model = llama_model_load_from_file(body.at("path").get<std::string>().c_str(), params);
        if (!model) {
            throw std::runtime_error(first_error);
        }

        const auto * vocab = llama_model_get_vocab(model);
        common_json  control = common_json::array(), added = common_json::array();
        for (llama_token token = 0; token < llama_vocab_n_tokens(vocab); token++) {
            const auto attributes = llama_vocab_get_attr(vocab, token);
            if (attributes & (LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_UNKNOWN)) {
                control.push_back(common_json::array({ token, llama_vocab_get_text(vocab, token) }));
            } else if (attributes & LLAMA_TOKEN_ATTR_USER_DEFINED) {
                added.push_back(llama_vocab_get_text(vocab, token));
            }
        }
        const char * rerank_template = llama_model_chat_template(model, "rerank");
        return common_json{
            { "model", expertd::address(model) },
            { "size", llama_vocab_n_tokens(vocab) },
            { "roles", common_json{
                { "bos", llama_vocab_bos(vocab) },
                { "eos", llama_vocab_eos(vocab) },
                { "sep", llama_vocab_sep(vocab) },
                { "fim_pre", llama_vocab_fim_pre(vocab) },
                { "fim_suf", llama_vocab_fim_suf(vocab) },
                { "fim_mid", llama_vocab_fim_mid(vocab) },
                { "fim_rep", llama_vocab_fim_rep(vocab) },
                { "fim_sep", llama_vocab_fim_sep(vocab) },
            } },
            { "adds", common_json{
                { "bos", llama_vocab_get_add_bos(vocab) },
                { "eos", llama_vocab_get_add_eos(vocab) },
                { "sep", llama_vocab_get_add_sep(vocab) },
            } },
            { "rerank_template", std::string(rerank_template ? rerank_template : "") },
            { "control", control },
            { "added", added },
            { "sampling_defaults", sampling_defaults(model) },
        };
    });
}

EXPERTD_API const char * expertd_vocabulary_tokenize(const llama_model * model, const char * request) {
    return expertd::reply(request, [&](const common_json & body) {
        return common_tokenize(llama_model_get_vocab(model), body.at("text"), body.at("add_special").get<bool>(),
                               body.at("parse_special").get<bool>());
    });
}

// Each piece is a list of bytes, since it need not be whole UTF-8.
EXPERTD_API const char * expertd_vocabulary_pieces(const llama_model * model, const char * request) {
    return expertd::reply(request, [&](const common_json & body) {
        common_json pieces = common_json::array();
        for (const llama_token token : body.at("tokens").get<llama_tokens>()) {
            const auto piece = common_token_to_piece(llama_model_get_vocab(model), token, true);
            pieces.push_back(std::vector<unsigned char>(piece.begin(), piece.end()));
        }
        return pieces;
    });
}

// Every token's bytes, in hexadecimal. Those of a token that is not text start with FF, as llguidance wants.
// With `sparse`, an ordinary token of several bytes has none.
EXPERTD_API const char * expertd_vocabulary_tokens(const llama_model * model, const char * request) {
    return expertd::reply(request, [&](const common_json & body) {
        const auto * vocab  = llama_model_get_vocab(model);
        const bool   sparse = body.at("sparse").get<bool>();
        std::string  pieces;
        llama_tokens ends;
        for (llama_token token = 0; token < llama_vocab_n_tokens(vocab); token++) {
            const bool is_end = llama_vocab_is_eog(vocab, token);
            if (is_end) {
                ends.push_back(token);
            }
            std::string piece = common_token_to_piece(vocab, token, true);
            const auto  kind  = llama_vocab_get_attr(vocab, token);
            if (is_end || kind & (LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_UNKNOWN)) {
                piece.insert(0, "\xff");
            } else if (piece[0] == '\xff' || (sparse && piece.size() > 1 && !(kind & LLAMA_TOKEN_ATTR_USER_DEFINED))) {
                piece.clear();
            }
            for (const unsigned char byte : piece) {
                pieces += { "0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15] };
            }
            pieces += ',';
        }
        pieces.pop_back();
        return common_json{ { "pieces", pieces }, { "ends", ends } };
    });
}
