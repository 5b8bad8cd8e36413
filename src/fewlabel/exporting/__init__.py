"""A model in other libraries' formats, a file for each. All are checked against the original."""
