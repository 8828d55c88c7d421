"""Makes the quantizers of other libraries' models search with vqcore."""

from vqcore.acceleration.models import accelerate

__all__ = ["accelerate"]
