"""The parts that backbones are built from."""
