"""The code samples of the manual."""
