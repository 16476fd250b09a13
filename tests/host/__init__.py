"""Tests of the C++ that runs on the host, through its Python module. They need no GPU."""
