"""The two classifiers: arrays in, arrays out."""
