"""`vqcore check`: every op on every path of one device, against the float64 reference."""
