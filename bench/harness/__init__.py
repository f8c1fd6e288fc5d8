"""Starting servers, and other ground that the benchmarks and the tests share."""
