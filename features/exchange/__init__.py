"""The field's feature files, in and out. docs/reference/hdf5.md describes the layouts."""
