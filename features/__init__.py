"""The store, dataset annotations and their metrics. Imports without torch."""
