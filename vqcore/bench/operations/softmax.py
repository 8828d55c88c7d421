"""An output layer's loss and all its gradients."""

from vqcore.bench.output_layers import Training

OPERATION = Training().operation()
