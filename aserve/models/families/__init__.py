"""One short file for each family: how its config becomes layers."""
