"""Each group of rows is a function that is given a scratch folder."""
