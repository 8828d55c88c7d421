"""The experiments of both papers, behind `vqcore reproduce`."""
