"""`vqcore cluster`: k-means from files of rows to a folder of results."""
