// An MTP head in a file of its own is loaded as the model's last layers, as if it were in the model's file. So it reads
// the model's embeddings and output, and its experts are placed, pinned and cached with the others.
#pragma once

#include <string>
#include <vector>

struct llama_model_loader;

namespace expertd {

// A head's files follow the model's, after an empty path. Removes them from `paths`.
std::vector<std::string> take_head_paths(std::vector<std::string> & paths);

// Call it once the model's own files are open. Throws if the head is not one for this model.
void add_head(llama_model_loader &, const std::vector<std::string> & paths);

} // namespace expertd
