"""`vqcore cluster` and `vqcore dedup`: from files of rows to a folder of results."""
