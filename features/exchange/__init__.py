"""The field's feature files, in and out. docs/reference/feature-files.md has the layouts."""
