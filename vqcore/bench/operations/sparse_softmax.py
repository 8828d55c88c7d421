"""An output layer's loss and all its gradients, ours sparse."""

from vqcore.bench.output_layers import Training

OPERATION = Training(sparse=True).operation()
