"""The experiments of both papers, behind `vqcore reproduce`."""

# The presets of either model that have the paper's networks.
PRESET_NAMES = ("quick", "classic", "paper")
