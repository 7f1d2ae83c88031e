"""Media readers and extractors: pixels, samples or text in, arrays out."""
