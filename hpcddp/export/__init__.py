"""A trained model as the files that other tools load."""
