"""From a decoded frame to upright RGB pixels of the wanted size."""
