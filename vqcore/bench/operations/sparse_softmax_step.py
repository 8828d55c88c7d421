"""An output layer's whole training step with SGD, ours on sparse gradients."""

from vqcore.bench.output_layers import Training

OPERATION = Training(sparse=True, updates=True).operation()
