"""The types, errors and protocols that every other part shares."""
