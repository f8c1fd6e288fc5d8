"""Everything that touches llama.cpp, in a folder for each process that it runs in."""
