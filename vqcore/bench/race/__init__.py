"""`vqcore bench kmeans`: whole runs at the scale of an index, compared at equal inertia."""
