"""Sources, to one table of samples, to uint8 pixels, to augmented batches."""
