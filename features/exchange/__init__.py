"""The field's feature files, in and out. docs/hdf5.md describes the layouts."""
